import math
from typing import Literal, Self

from pydantic import model_validator

from selfreg_ray.methods import (
    MOST_NEIGHBOURS,
    linear_range,
    log_range,
    one_of,
    setting,
)
from selfreg_ray.methods.dann.adaptation import AdaptationSettings
from selfreg_ray.methods.dann.method import DANNSettings

_WEIGHTS = log_range(0.1, 10)
_DANN_EPOCHS = 20
_NEIGHBOURS = {"guess_from": "neighbours"}


class FixBiSettings(AdaptationSettings):
    epochs: int = setting(200, "Passes over the smaller domain. Each ends with a score.", ge=1)
    lr: float = setting(1e-3, "Learning rate.", gt=0, search=log_range(5e-3, 0.03))
    weight_decay: float = setting(5e-4, "SGD's L2 penalty, or AdamW's decay.", ge=0)
    lambda_sd: float = setting(
        0.7,
        "Share of the source image in the source-dominant mixture.",
        gt=0,
        le=1,
        search=linear_range(0.55, 0.9),
    )
    lambda_td: float | None = setting(
        None, "The same for the target-dominant one. Default: 1 - lambda_sd.", ge=0, lt=1
    )
    threshold: Literal["adaptive", "fixed"] = setting(
        "adaptive", "What makes a prediction confident.", search=one_of("adaptive", "fixed")
    )
    kappa: float = setting(
        2,
        "Deviations below the batch's mean confidence.",
        ge=0,
        when={"threshold": "adaptive"},
        search=linear_range(0.5, 2.5),
    )
    tau: float = setting(
        0.9,
        "Least confident probability.",
        gt=0,
        lt=1,
        when={"threshold": "fixed"},
        search=linear_range(0.5, 0.99),
    )
    warmup: float = setting(
        0.5,
        "Share of the epochs before matching and consistency begin.",
        ge=0,
        lt=1,
        search=linear_range(0.1, 0.6),
    )
    lambda_mixup: float = setting(1, "Weight of the mixup loss; 0 turns it off.", ge=0)
    lambda_matching: float = setting(1, "Weight of bidirectional matching.", ge=0, search=_WEIGHTS)
    lambda_penalization: float = setting(1, "Weight of self-penalization.", ge=0, search=_WEIGHTS)
    lambda_consistency: float = setting(1, "Weight of consistency.", ge=0, search=_WEIGHTS)
    penalize: Literal["warmup", "always"] = setting("warmup", "When self-penalization applies.")
    temperature: float = setting(5, "First value of self-penalization's temperature.", ge=1)
    guess_from: Literal["augmented", "plain", "neighbours"] = setting(
        "augmented",
        "What a target image's pseudo-label is taken from: the image, augmented or not, or its "
        "neighbours too.",
    )
    neighbours: int = setting(
        7,
        "Nearest target images that have a say in a pseudo-label.",
        ge=1,
        le=MOST_NEIGHBOURS,
        when=_NEIGHBOURS,
        search=log_range(4, 16),
    )
    spread: float = setting(
        0.7,
        "The neighbours' share in a pseudo-label.",
        ge=0,
        lt=1,
        when=_NEIGHBOURS,
        search=linear_range(0.4, 0.9),
    )
    balance: float = setting(
        0,
        "How far the classes of pseudo-labels are evened out. 1 is for targets with even classes.",
        ge=0,
        le=1,
        search=linear_range(0, 0.9),
    )
    start: Literal["dann", "probe"] = setting(
        "dann", "Where the first pseudo-labels come from. probe needs guess_from: neighbours."
    )
    match_contrast: bool = setting(
        False, "Give a source image its partner's mean colour and contrast before mixing."
    )
    max_source_drop: float = setting(
        0.1, "Reject an epoch whose source accuracy is this far below the start's.", ge=0, le=1
    )
    dann_steps: int = setting(20_000, "Steps of the DANN that both networks start from.", ge=1)
    dann_lr: float = setting(0.01, "That DANN's learning rate.", gt=0)
    dann_lambda_domain: float = setting(1, "That DANN's lambda_domain.", ge=0)
    dann_discriminator_width: int = setting(1024, "That DANN's discriminator_width.", ge=1)

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, object]:
        own = {"guess_from": "neighbours", "start": "probe", "balance": 0.5, "kappa": 1}
        own |= {"warmup": 0.2, "epochs": 8, "lr": 0.01}
        own |= {"dann_steps": 300, "dann_lr": 0.01 if frozen else 2e-3, "dann_lambda_domain": 0.3}
        own |= {"dann_discriminator_width": 128} if frozen else {}
        return super().pretrained_defaults(frozen) | own

    @classmethod
    def defaults(cls, given: dict[str, object]) -> dict[str, object]:
        found = super().defaults(given)
        wants_dann = any(name.startswith("dann_") for name in given)
        if wants_dann or given.get("guess_from", "neighbours") != "neighbours":
            found["start"] = "dann"
        return found

    @property
    def ratios(self) -> tuple[float, float]:
        return self.lambda_sd, 1 - self.lambda_sd if self.lambda_td is None else self.lambda_td

    @property
    def warmup_epochs(self) -> int:
        """Always leaves an epoch for matching."""
        return min(math.floor(self.warmup * self.epochs + 0.5), self.epochs - 1)

    def loss_weights(self, epoch: int) -> dict[str, float]:
        warm = epoch >= self.warmup_epochs
        return {
            "mixup": self.lambda_mixup,
            "matching": self.lambda_matching * warm,
            "penalization": self.lambda_penalization * (not warm or self.penalize == "always"),
            "consistency": self.lambda_consistency * warm,
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ratios[1] >= self.lambda_sd:
            raise ValueError(
                f"lambda_td ({self.ratios[1]:.3g}) must be below lambda_sd ({self.lambda_sd:.3g})"
            )
        limit = (self.batch_size - 1) / math.sqrt(self.batch_size)
        if self.threshold == "adaptive" and self.kappa >= limit:
            raise ValueError(
                f"with batch_size {self.batch_size}, kappa must be below {limit:.2f}, or no "
                "prediction can fall below the threshold"
            )
        if self.start == "probe" and self.guess_from != "neighbours":
            raise ValueError("start: probe needs guess_from: neighbours")
        if self.match_contrast and self.freeze and self.views:
            raise ValueError("match_contrast changes pixels; with freeze, set views to null")
        weights = (self.lambda_matching, self.lambda_penalization, self.lambda_consistency)
        if not self.lambda_mixup and not any(weights):
            raise ValueError("every loss is switched off; give one a weight above 0")
        return self

    def dann(self) -> DANNSettings:
        """The same network and augmentation, with DANN's own optimizer."""
        own = {"epochs", "epoch_steps", "lr", "momentum", "weight_decay", "schedule"}
        epochs = min(_DANN_EPOCHS, math.ceil(self.dann_steps / 100))
        return DANNSettings(
            **self.model_dump(include=AdaptationSettings.model_fields.keys() - own),
            epochs=epochs,
            epoch_steps=math.ceil(self.dann_steps / epochs),
            lr=self.dann_lr,
            lambda_domain=self.dann_lambda_domain,
            discriminator_width=self.dann_discriminator_width,
        )
