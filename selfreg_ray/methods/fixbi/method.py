import dataclasses
import functools

import torch
from torch import Tensor, nn

from selfreg_ray.methods import (
    Classifier,
    Context,
    Evaluation,
    Modes,
    Step,
    Variant,
    match_contrast,
    place,
    spread,
)
from selfreg_ray.methods.dann.adaptation import Adaptation
from selfreg_ray.methods.fixbi import losses
from selfreg_ray.methods.fixbi.settings import FixBiSettings

_NAMES = ("sd", "td")
# Finding neighbours takes time that grows with the square of this.
GUESSED_IMAGES = 50_000
# At the usual penalty the probe's probabilities are nearly even, and would say too little.
PROBE_SHARPNESS = 2
WHOLE_SET_ROUNDS = 20


class FixBi(Adaptation[FixBiSettings]):
    """Two classifiers, one near each domain, that teach each other on unlabelled target images."""

    settings_type = FixBiSettings

    # With `guess_from: neighbours`, the probabilities that label each target image this epoch.
    guessed: Tensor

    def __init__(self, settings: FixBiSettings, context: Context) -> None:
        from_dann = settings.start == "dann"
        super().__init__(settings, context, members=2, start=None if from_dann else settings)
        for network in self.model.networks if from_dann else ():
            network.load_state_dict(context.stage("start", Classifier).networks[0].state_dict())
        place(self.model, context.device).eval()
        self.start_accuracy = self.accuracy(self.held_out) if from_dann else 0
        self.temperatures = nn.Parameter(torch.full((2,), float(settings.temperature)))
        self.optimizer.add_param_group({"params": [self.temperatures], "weight_decay": 0})
        if settings.guess_from == "neighbours":
            self._start_guessing()

    def _start_guessing(self) -> None:
        """Every target image that has neighbours is trained on, so none is held out."""
        target = self.context.data["target"]
        self.target = self.for_training(target).sample(GUESSED_IMAGES)
        self._plain_target = self.for_scoring(target).sample(GUESSED_IMAGES)
        self._around = around = self.neighbourhood(target, GUESSED_IMAGES)
        if self.settings.start == "probe":
            logits = PROBE_SHARPNESS * (around.logits + self.settings.align * around.centring)
        else:
            logits = self.outputs(self._plain_target)[0]
        self.register_buffer("guessed", self._labelling(logits))

    def _labelling(self, logits: Tensor) -> Tensor:
        settings = self.settings
        neighbours = self._around.neighbours[:, : settings.neighbours]
        shared = spread(logits.float().softmax(1), neighbours, settings.spread)
        return losses.balanced(shared, settings.balance, WHOLE_SET_ROUNDS)

    def step(self, step: Step) -> dict[str, Tensor]:
        source, labels = step.labelled(self.source)
        plain = step.images(self.target)
        source, target = self.augment(source, step.random), self.augment(plain, step.random)
        if self.settings.guess_from == "neighbours":
            plain = self.guessed[step.indices(self.target)]
        weights = self.settings.loss_weights(step.epoch)
        weighted = functools.partial(self.losses, weights)
        batch = source, labels, target, plain
        logged = step.minimise(self.scheduled(step), weighted, *batch, phase=weights)
        # The gradient only ever raises a temperature, but momentum could carry one below 1.
        self.temperatures.data.clamp_(min=1)
        return logged

    def losses(
        self,
        weights: dict[str, float],
        source: Tensor,
        labels: Tensor,
        target: Tensor,
        plain: Tensor,
    ) -> dict[str, Tensor]:
        """`plain` is what pseudo-labels are taken from: the target images, or `guessed` rows."""
        settings, networks = self.settings, self.model.networks
        if settings.match_contrast:
            source = match_contrast(source, target)
        with torch.set_grad_enabled(bool(weights["matching"] or weights["penalization"])):
            logits = [network(target).float() for network in networks]
        guesses, confident, thresholds = self._guess(plain, logits)
        terms: dict[str, list[Tensor]] = {name: [] for name in weights}
        for own, network in enumerate(networks):
            peer, ratio = 1 - own, settings.ratios[own]
            if weights["mixup"]:
                mixed = network(target.lerp(source, ratio))
                terms["mixup"].append(
                    losses.fixed_mixup(mixed, labels, guesses[own], ratio, settings.label_smoothing)
                )
            if weights["matching"]:
                taught = losses.matching(logits[own], guesses[peer], confident[peer])
                terms["matching"].append(taught)
            if weights["penalization"]:
                unsure = guesses[own], ~confident[own], self.temperatures[own]
                terms["penalization"].append(losses.self_penalization(logits[own], *unsure))
        if weights["consistency"]:
            halfway = target.lerp(source, 0.5)
            terms["consistency"].append(losses.consistency(*(net(halfway) for net in networks)))
        sums = {name: sum(parts, target.new_zeros(())) for name, parts in terms.items()}
        sums["loss"] = torch.stack([w * sums[name] for name, w in weights.items()]).sum()
        watched = {
            "threshold": thresholds,
            "confident_share": confident.float().mean(1),
            "temperature": self.temperatures,
        }
        return sums | {
            f"{k}_{name}": v[i] for k, v in watched.items() for i, name in enumerate(_NAMES)
        }

    @torch.no_grad()
    def _guess(self, plain: Tensor, logits: list[Tensor]) -> tuple[Tensor, ...]:
        """For each network: its labels for this worker's images, which are confident, and why."""
        workers = self.context.workers
        if self.settings.guess_from == "plain":
            logits = [network(self.unaugmented(plain)).float() for network in self.model.networks]
        if self.settings.guess_from == "neighbours":
            probabilities = workers.gather(torch.stack([plain, plain], 1))
        else:
            probabilities = workers.gather(torch.stack(logits, 1).softmax(2))
            if self.settings.balance:
                probabilities = losses.balanced(probabilities, self.settings.balance)
        confidence, guesses = probabilities.max(2)
        thresholds = self._thresholds(confidence)
        return workers.shard(guesses).T, workers.shard(confidence >= thresholds).T, thresholds

    def _thresholds(self, confidence: Tensor) -> Tensor:
        """One for each network, from the confidences of the whole batch."""
        if self.settings.threshold == "fixed":
            return confidence.new_full((2,), self.settings.tau)
        return torch.stack(
            [losses.adaptive_threshold(c, self.settings.kappa) for c in confidence.T]
        )

    def evaluate(self, epoch: int) -> Evaluation:
        evaluation = super().evaluate(epoch)
        if self.settings.guess_from == "neighbours":
            self.guessed.copy_(self._labelling(self.outputs(self._plain_target)[0]))
        accuracy = evaluation.metrics["source_accuracy"]
        if not evaluation.breach and accuracy < self.start_accuracy - self.settings.max_source_drop:
            breach = f"source accuracy fell from {self.start_accuracy:.3f} to {accuracy:.3f}"
            return dataclasses.replace(evaluation, breach=breach)
        return evaluation

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        """Mixup softens predictions, which plain BNM would hold against it."""
        return {"scaled_bnm": "max"}

    @classmethod
    def stages(cls, settings: FixBiSettings, reference: FixBiSettings) -> list[Variant]:
        return [Variant("start", settings.dann(), "dann")] if settings.start == "dann" else []

    @classmethod
    def baseline(cls, settings: FixBiSettings) -> Variant:
        return Variant("DANN", settings.dann(), "dann")

    @classmethod
    def baselines(cls, settings: FixBiSettings) -> list[Variant]:
        """DANN is one wherever FixBi starts from it."""
        starts_from = [cls.baseline(settings)] * (settings.start == "dann")
        return super().baselines(settings) + starts_from * settings.follows_backbone

    @classmethod
    def grace(cls, settings: FixBiSettings) -> int:
        """From the probe, the first epoch already shows what the pseudo-labels are worth."""
        return int(settings.warmup_epochs) if settings.start == "dann" else 0
