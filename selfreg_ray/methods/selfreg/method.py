import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray import __version__
from selfreg_ray.data.draws import Draws
from selfreg_ray.data.images import Images
from selfreg_ray.data.roles import fingerprint
from selfreg_ray.data.shared import SharedBatches
from selfreg_ray.methods import (
    ClassifierMethod,
    ClassifierSettings,
    Context,
    Evaluation,
    Step,
    Variant,
    log_range,
    one_of,
    setting,
)
from selfreg_ray.methods.adain.method import AdaIN, AdaINSettings, StylizerSettings
from selfreg_ray.methods.adain.networks import Stylizer
from selfreg_ray.methods.adain.styles import StyleBank, kept_bank, weights_digest
from selfreg_ray.methods.classification import AugmentSettings
from selfreg_ray.methods.contract import Modes
from selfreg_ray.seeds import digest

DECODER_EPOCHS = 4
UNSEEN_STYLES = 256


class SelfRegSettings(StylizerSettings, ClassifierSettings):
    lambda_reg: float = setting(
        0.5, "Weight of the distance between features.", ge=0, search=log_range(0.01, 10)
    )
    lambda_s: float = setting(
        10, "Weight of the decoder's style loss.", gt=0, search=one_of(1, 10, 30)
    )
    restyle: bool = setting(True, "Train on restyled images; false is source-only training.")
    alpha: float = setting(1, "Strength of the restyling.", gt=0, le=1)
    texture: float = setting(
        0, "Largest share of the style picture mixed into an image before restyling.", ge=0, lt=1
    )
    decoder_steps: int = setting(100_000, "Training steps of each decoder.", ge=1)
    decoder_batch_size: int = setting(16, "Images a step for the decoder.", ge=1)
    decoder_lr: float = setting(1e-4, "Learning rate of the decoder.", gt=0)

    def decoder(self) -> AdaINSettings:
        own: dict[str, Any] = {
            "epochs": DECODER_EPOCHS,
            "epoch_steps": math.ceil(self.decoder_steps / DECODER_EPOCHS),
            "batch_size": self.decoder_batch_size,
            "lr": self.decoder_lr,
        }
        return AdaINSettings(**self.model_dump(include=set(StylizerSettings.model_fields)) | own)


def self_regularization(
    clean: Tensor, restyled: Tensor, logits: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The task loss, which sees the restyled image alone, and the distance between features."""
    return functional.cross_entropy(logits, labels), functional.mse_loss(clean, restyled)


@dataclass(frozen=True)
class Restyler:
    """Not a module, so that the frozen networks stay out of the classifier's checkpoints."""

    stylizer: Stylizer
    bank: StyleBank
    settings: SelfRegSettings

    @torch.no_grad()
    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        chosen = draws.integers(len(images), self.bank.count)
        if self.settings.texture:
            # AdaIN only rescales channels, so a flat ground would stay flat in every style.
            share = draws.uniform(len(images), 1, 1, 1, high=self.settings.texture)
            images = images.lerp(self.bank.pixels(chosen), share)
        return self.stylizer.restyle(images, self.bank.levels[-1].rows(chosen), self.settings.alpha)

    def key(self, images: Images) -> str:
        """All that decides its results on `images`, except for the draws."""
        return digest(
            [weights_digest(self.stylizer), self.stylizer.config, self.bank.key],
            [fingerprint(images).model_dump(), images.pixels.shape],
            [self.settings.alpha, self.settings.texture, __version__],
        )


class SelfRegularization(ClassifierMethod[SelfRegSettings]):
    """A classifier whose features ignore style, trained without any image of the target."""

    settings_type = SelfRegSettings
    roles: ClassVar = {**ClassifierMethod.roles, **AdaIN.roles}

    def __init__(self, settings: SelfRegSettings, context: Context) -> None:
        super().__init__(settings, context)
        styles, unseen = context.split(context.data["styles"])
        judge = context.stages["judge"]
        bank = kept_bank(judge, unseen, UNSEEN_STYLES, keep_pixels=True)
        self.judge = Restyler(judge, bank, context.reference)
        self._judged: dict[int, SharedBatches] = {}
        if settings.restyle:
            decoder = context.stages["decoder"]
            bank = kept_bank(decoder, styles, settings.style_crops, bool(settings.texture))
            self.restyle = Restyler(decoder, bank, settings)
            self.restyled = SharedBatches(self._batches_key())

    def _batches_key(self) -> str:
        """Trials that differ only in their classifier and its optimizer get the same key."""
        context = self.context
        drawn = AugmentSettings.model_fields.keys() - {"epochs", "epoch_steps"}
        return digest(
            self.restyle.key(self.source),
            self.settings.model_dump(include=drawn),
            [context.seed, context.image_size, context.workers.rank, context.workers.count],
        )

    def _restyle_held_out(self, images: Tensor, draws: Draws) -> Tensor:
        """Every epoch of every trial scores the same batches, of which the last may be shorter."""
        count = len(images)
        if count not in self._judged:
            self._judged[count] = SharedBatches(digest(self.judge.key(self.held_out), count))
        return self._judged[count].get(draws.seed, images, lambda: self.judge(images, draws))

    def step(self, step: Step) -> dict[str, Tensor]:
        images, labels = step.labelled(self.source)
        images = self.augment(images, step.random)
        if not self.settings.restyle:
            return step.minimise(self.scheduled(step), self.supervised_loss, images, labels)
        redrawn = self.restyled.get(step.index, images, lambda: self.restyle(images, step.random))
        return step.minimise(self.scheduled(step), self.losses, images, redrawn, labels)

    def losses(self, images: Tensor, redrawn: Tensor, labels: Tensor) -> dict[str, Tensor]:
        restyled, weight = self.network.features(redrawn), self.settings.lambda_reg
        # Without the regulariser the clean pass still runs, or the ablation would also change
        # BatchNorm's running statistics.
        with torch.set_grad_enabled(weight > 0):
            clean = self.network.features(images)
        task, distance = self_regularization(clean, restyled, self.network.head(restyled), labels)
        return {"loss": task + weight * distance, "task": task, "regularization": distance}

    def evaluate(self, epoch: int) -> Evaluation:
        """Clean accuracy alone would favour no restyling, and the distance favours no features."""
        scores = super().evaluate(epoch).metrics
        scores["restyled_accuracy"] = self.accuracy(self.held_out, self._restyle_held_out)
        parts = ("source_accuracy", "corrupted_accuracy", "restyled_accuracy")
        return Evaluation(scores | {"robust_accuracy": sum(scores[p] for p in parts) / len(parts)})

    def pictures(self) -> dict[str, Tensor]:
        images = self.model.prepare(self.context.first(self.held_out))
        restyle = self.restyle if self.settings.restyle else self.judge
        rows = [restyle(images, Draws(row, images.device)) for row in range(3)]
        return {"restyled": torch.stack([images, *rows])}

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        return {"robust_accuracy": "max", "restyled_accuracy": "max"}

    @classmethod
    def check(cls, settings: Any, image_size: int) -> None:
        settings.check_size(image_size)

    @classmethod
    def stages(cls, settings: Any, reference: Any) -> list[Variant]:
        own = [Variant("decoder", settings.decoder(), "adain")] if settings.restyle else []
        return [*own, Variant("judge", reference.decoder(), "adain")]

    @classmethod
    def baseline(cls, settings: Any) -> Variant:
        return Variant("source-only", settings.model_copy(update={"restyle": False}))
