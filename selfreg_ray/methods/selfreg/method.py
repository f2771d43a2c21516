import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.methods import (
    AugmentSettings,
    ClassifierMethod,
    ClassifierSettings,
    Context,
    Draws,
    Evaluation,
    Images,
    LabelledImages,
    Modes,
    SharedBatches,
    Step,
    Variant,
    View,
    code_version,
    digest,
    log_range,
    one_of,
    random_crop,
    random_tint,
    setting,
)
from selfreg_ray.methods.adain.losses import adain
from selfreg_ray.methods.adain.method import AdaIN, AdaINSettings, StylizerSettings
from selfreg_ray.methods.adain.networks import Stylizer
from selfreg_ray.methods.adain.styles import StyleBank, kept_bank, weights_digest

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
    bottleneck: int = setting(0, "Width of a layer between backbone and classifier, or 0.", ge=0)
    decoder_steps: int = setting(100_000, "Training steps of each decoder.", ge=1)
    decoder_batch_size: int = setting(16, "Images a step for the decoder.", ge=1)
    decoder_lr: float = setting(1e-4, "Learning rate of the decoder.", gt=0)

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, object]:
        """Without a layer that trains, the distance between features could not change."""
        return super().pretrained_defaults(frozen) | ({"bottleneck": 256} if frozen else {})

    def decoder(self) -> AdaINSettings:
        own: dict[str, Any] = {
            "epochs": DECODER_EPOCHS,
            "epoch_steps": math.ceil(self.decoder_steps / DECODER_EPOCHS),
            "batch_size": self.decoder_batch_size,
            "lr": self.decoder_lr,
        }
        return AdaINSettings(**self.model_dump(include=set(StylizerSettings.model_fields)) | own)


def self_regularization(
    clean: Tensor, restyled: Tensor, logits: Tensor, labels: Tensor, smoothing: float = 0
) -> tuple[Tensor, Tensor]:
    """The task loss, which sees the restyled image alone, and the distance between features."""
    task = functional.cross_entropy(logits, labels, label_smoothing=smoothing)
    return task, functional.mse_loss(clean, restyled)


def _fitted(pictures: Tensor, images: Tensor) -> Tensor:
    """Style crops are `image_size` wide, and held-out images `load_size`."""
    same = pictures.shape == images.shape
    return pictures if same else functional.interpolate(pictures, images.shape[2:], mode="bilinear")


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
            images = images.lerp(_fitted(self.bank.pixels(chosen), images), share)
        return self.stylizer.restyle(images, self.bank.levels[-1].rows(chosen), self.settings.alpha)

    def key(self, images: Images) -> str:
        """All that decides its results on `images`, except for the draws."""
        return digest(
            [weights_digest(self.stylizer), self.stylizer.config, self.bank.key],
            images.content_key(),
            [
                self.settings.alpha,
                self.settings.texture,
                code_version(Stylizer, StyleBank, adain, Restyler, random_crop, random_tint, Draws),
            ],
        )


class SelfRegularization(ClassifierMethod[SelfRegSettings]):
    """A classifier whose features ignore style, trained without any image of the target."""

    settings_type = SelfRegSettings
    roles: ClassVar = {**ClassifierMethod.roles, **AdaIN.roles}
    takes_features = True
    former_names: ClassVar = {"judge": "scoring_decoder"}

    def __init__(self, settings: SelfRegSettings, context: Context) -> None:
        super().__init__(settings, context, bottleneck=settings.bottleneck)
        styles, unseen = context.split(context.data["styles"])
        scoring_decoder = context.stage("scoring_decoder", Stylizer)
        bank = kept_bank(scoring_decoder, unseen, UNSEEN_STYLES, keep_pixels=True)
        self.scoring_restyler = Restyler(scoring_decoder, bank, self.reference)
        self._scoring_key = self.scoring_restyler.key(self.held_out)
        self._scoring_batches: dict[int, SharedBatches] = {}
        if settings.restyle:
            decoder = context.stage("decoder", Stylizer)
            bank = kept_bank(decoder, styles, settings.style_crops, bool(settings.texture))
            self.restyle = Restyler(decoder, bank, settings)
            if self.on_features:
                self.source = self._with_restyled_views()
            else:
                self.restyled = SharedBatches(self._batches_key())

    def _with_restyled_views(self) -> LabelledImages:
        """The source, whose views are the clean ones and then a restyled copy of each."""
        everything, views = self.parts.images, self.views()
        clean = views[1:] or views * (self.settings.views or 1)
        key = self.restyle.key(everything)

        def restyled(view: View, seed: int) -> View:
            def change(images: Tensor, draws: Draws) -> Tensor:
                return self.restyle(view.change(images, draws), draws)

            return View([view.key, key], change, seed)

        both = [*clean, *(restyled(view, seed) for seed, view in enumerate(clean))]
        return self.source.with_features(self.model.trunk.attach(everything, both).features)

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
        if count not in self._scoring_batches:
            self._scoring_batches[count] = SharedBatches(digest(self._scoring_key, count))
        return self._scoring_batches[count].get(
            draws.seed, images, lambda: self.scoring_restyler(images, draws)
        )

    def step(self, step: Step) -> dict[str, Tensor]:
        images, labels = step.labelled(self.source)
        if self.on_features and self.settings.restyle:
            pairs = self.split_views(images).unflatten(1, (2, -1))
            rows = torch.arange(len(pairs), device=pairs.device)
            pair = pairs[rows, :, step.random.integers(len(pairs), pairs.shape[2])]
            return step.minimise(self.scheduled(step), self.losses, *pair.unbind(1), labels)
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
        task, distance = self_regularization(
            clean, restyled, self.network.head(restyled), labels, self.settings.label_smoothing
        )
        return {"loss": task + weight * distance, "task": task, "regularization": distance}

    def evaluate(self, epoch: int) -> Evaluation:
        """Clean accuracy alone would favour no restyling, and the distance favours no features."""
        evaluation = super().evaluate(epoch)
        scores = evaluation.metrics
        if (
            "corrupted_accuracy" not in scores
            and "restyled_accuracy" not in self.context.objectives
        ):
            return evaluation
        change = self.scoring_restyler if self.on_features else self._restyle_held_out
        scores["restyled_accuracy"] = self.accuracy_in(View(self._scoring_key, change))
        parts = ("source_accuracy", "corrupted_accuracy", "restyled_accuracy")
        if "corrupted_accuracy" in scores and not self.context.has_rivals:
            scores["robust_accuracy"] = sum(scores[part] for part in parts) / len(parts)
        return evaluation

    def pictures(self) -> dict[str, Tensor]:
        images = self.model.prepare(self.context.first(self.held_out))
        restyle = self.restyle if self.settings.restyle else self.scoring_restyler
        rows = [restyle(images, Draws(row, images.device)) for row in range(3)]
        return {"restyled": torch.stack([images, *rows])}

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        return {"robust_accuracy": "max", "restyled_accuracy": "max"}

    @classmethod
    def check(cls, settings: SelfRegSettings, image_size: int) -> None:
        settings.check_size(image_size)

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        """Each value of `lambda_s` costs a decoder, and a pass of the backbone over its views."""
        decoder = {"encoder_depth": 2, "decoder_steps": 200, "decoder_batch_size": 4}
        small = decoder | {"decoder_lr": 1e-3, "style_crops": 256, "lambda_s": 10, "views": 1}
        return super().starter(has_gpu) | ({"decoder_steps": 20_000} if has_gpu else small)

    @classmethod
    def stages(cls, settings: SelfRegSettings, reference: SelfRegSettings) -> list[Variant]:
        own = [Variant("decoder", settings.decoder(), "adain")] if settings.restyle else []
        return [*own, Variant("scoring_decoder", reference.decoder(), "adain")]

    @classmethod
    def baseline(cls, settings: SelfRegSettings) -> Variant:
        """What only restyling uses is reset, so that the baseline is not tuned in it."""
        unused = ("lambda_reg", "lambda_s", "alpha", "texture")
        usual = {name: SelfRegSettings.model_fields[name].default for name in unused}
        return Variant("source-only", settings.model_copy(update={"restyle": False, **usual}))
