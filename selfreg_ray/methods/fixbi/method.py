import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from selfreg_ray.methods import Context, Evaluation, Step, Variant
from selfreg_ray.methods.context import place
from selfreg_ray.methods.dann.adaptation import Adaptation
from selfreg_ray.methods.fixbi import losses
from selfreg_ray.methods.fixbi.settings import FixBiSettings

_NAMES = ("sd", "td")


class FixBi(Adaptation[FixBiSettings]):
    """Two classifiers, one near each domain, that teach each other on unlabelled target images."""

    settings_type = FixBiSettings

    def __init__(self, settings: FixBiSettings, context: Context) -> None:
        super().__init__(settings, context, members=2, start=None)
        for network in self.model.networks:
            network.load_state_dict(context.stages["start"].networks[0].state_dict())
        place(self.model, context.device).eval()
        self.start_accuracy = self.accuracy(self.held_out)
        self.temperatures = nn.Parameter(torch.full((2,), float(settings.temperature)))
        self.optimizer.add_param_group({"params": [self.temperatures], "weight_decay": 0})

    def step(self, step: Step) -> dict[str, Tensor]:
        settings, networks = self.settings, self.model.networks
        source, labels = step.labelled(self.source)
        source = self.augment(source, step.random)
        target = self.augment(step.images(self.target), step.random)
        warm = step.epoch >= settings.warmup_epochs
        weights = {
            "mixup": settings.lambda_mixup,
            "matching": settings.lambda_matching * warm,
            "penalization": settings.lambda_penalization
            * (not warm or settings.penalize == "always"),
            "consistency": settings.lambda_consistency * warm,
        }
        with torch.set_grad_enabled(bool(weights["matching"] or weights["penalization"])):
            logits = [network(target).float() for network in networks]
        confidence, guesses = torch.stack(logits, 1).detach().softmax(2).max(2)
        thresholds = self._thresholds(step.workers.gather(confidence))
        confident = confidence >= thresholds
        terms = dict.fromkeys(weights, confidence.new_zeros(()))
        for own, network in enumerate(networks):
            peer, ratio = 1 - own, settings.ratios[own]
            if weights["mixup"]:
                mixed = network(target.lerp(source, ratio))
                terms["mixup"] = terms["mixup"] + losses.fixed_mixup(
                    mixed, labels, guesses[:, own], ratio
                )
            if weights["matching"]:
                taught = losses.matching(logits[own], guesses[:, peer], confident[:, peer])
                terms["matching"] = terms["matching"] + taught
            if weights["penalization"]:
                terms["penalization"] = terms["penalization"] + losses.self_penalization(
                    logits[own], guesses[:, own], ~confident[:, own], self.temperatures[own]
                )
        if weights["consistency"]:
            halfway = target.lerp(source, 0.5)
            terms["consistency"] = losses.consistency(*(network(halfway) for network in networks))
        if any(weights.values()):
            self.descend(step, torch.stack([w * terms[name] for name, w in weights.items()]).sum())
        # The gradient only ever raises a temperature, but momentum could carry one below 1.
        self.temperatures.data.clamp_(min=1)
        watched = {
            "threshold": thresholds,
            "confident_share": confident.float().mean(0),
            "temperature": self.temperatures,
        }
        return terms | {
            f"{k}_{name}": v[i] for k, v in watched.items() for i, name in enumerate(_NAMES)
        }

    def _thresholds(self, confidence: Tensor) -> Tensor:
        """One for each network, from the confidences of the whole batch."""
        if self.settings.threshold == "fixed":
            return confidence.new_full((2,), self.settings.tau)
        return torch.stack(
            [losses.adaptive_threshold(c, self.settings.kappa) for c in confidence.T]
        )

    def evaluate(self, epoch: int) -> Evaluation:
        evaluation = super().evaluate(epoch)
        accuracy = evaluation.metrics["source_accuracy"]
        if not evaluation.breach and accuracy < self.start_accuracy - self.settings.max_source_drop:
            breach = f"source accuracy fell from {self.start_accuracy:.3f} to {accuracy:.3f}"
            return dataclasses.replace(evaluation, breach=breach)
        return evaluation

    @classmethod
    def stages(cls, settings: Any, reference: Any) -> list[Variant]:
        return [Variant("start", settings.dann(), "dann")]

    @classmethod
    def baseline(cls, settings: Any) -> Variant:
        return Variant("DANN", settings.dann(), "dann")

    @classmethod
    def grace(cls, settings: Any) -> int:
        return int(settings.warmup_epochs)
