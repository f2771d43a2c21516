from typing import Literal, Self

from pydantic import model_validator

from selfreg_ray.methods import (
    BackboneName,
    BackboneSettings,
    Settings,
    WeightsFile,
    linear_range,
    log_range,
    one_of,
    setting,
)


class CycleGANSettings(Settings):
    epochs: int = setting(150, "Passes over the larger domain. Each ends with a score.", ge=1)
    batch_size: int = setting(4, "Images a step from each domain, over all workers.", ge=1)
    generator: Literal["omega", "resnet", "unet"] = setting(
        "omega", "The generators' architecture.", search=one_of("omega", "resnet", "unet")
    )
    residual: bool = setting(
        True, "Add the generator's output to its input.", search=one_of(True, False)
    )
    width: int | None = setting(
        None, "Channels of the first level. Default: 32 for omega, else 64.", ge=1
    )
    depth: int | None = setting(
        None, "Halvings. Default: 4 for omega, 2 for resnet, and down to a pixel for unet.", ge=1
    )
    blocks: int | None = setting(
        None,
        "Residual blocks. Default: 3 a level for omega, 9 for resnet.",
        ge=1,
        when={"generator": ["omega", "resnet"]},
    )
    lambda_cyc: float = setting(10, "Weight of the cycle loss.", ge=0, search=log_range(2, 20))
    lambda_id: float = setting(
        0, "Weight of the identity loss, times lambda_cyc.", ge=0, search=linear_range(0, 0.5)
    )
    lr: float = setting(2e-4, "Learning rate of Adam.", gt=0, search=log_range(5e-5, 5e-4))
    discriminator_lr: float | None = setting(None, "The discriminators' rate. Default: lr.", gt=0)
    decay: float = setting(
        1 / 3, "Last share of training, in which the rate falls to 0.", ge=0, le=1
    )
    pool: int = setting(50, "Earlier translations kept for each discriminator.", ge=0)
    flip: bool = setting(True, "Mirror half of the images.")
    discriminator_width: int = setting(64, "Channels of the discriminators' first layer.", ge=1)
    discriminator_depth: int = setting(3, "Their halvings; 3 sees 70-pixel patches.", ge=1)
    discriminator_backbone: BackboneName | None = setting(
        None, "A pretrained network whose features the discriminators see, in place of pixels."
    )
    discriminator_weights: WeightsFile = setting(None, "A file of that network's weights.")
    max_kid_ratio: float = setting(
        0.5, "Reject an epoch whose KID is above this share of untranslated images'.", gt=0
    )
    kid_backbone: BackboneName = setting(
        "resnet18.a1_in1k", "Pretrained network for KID; small_cnn is random and needs no download."
    )
    kid_weights: WeightsFile = setting(None, "A file of that network's weights.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.discriminator_network() == self.kid_network():
            raise ValueError(
                "the generators would learn to fool the network that scores them; set a "
                "kid_backbone other than discriminator_backbone, such as resnet50.a1_in1k"
            )
        return self

    def shape(self, image_size: int) -> dict[str, int]:
        halvings = min((image_size & -image_size).bit_length() - 1, 8)
        usual = {"omega": (32, 4, 3), "resnet": (64, 2, 9), "unet": (64, max(halvings, 2), 1)}
        width, depth, blocks = usual[self.generator]
        return {
            "width": self.width or width,
            "depth": self.depth or depth,
            "blocks": self.blocks or blocks,
        }

    def check_size(self, image_size: int) -> None:
        depth = self.shape(image_size)["depth"]
        least = 2**depth * (1 if self.generator == "unet" else 2)
        if image_size % 2**depth or image_size < least or (self.generator == "unet" and depth < 2):
            raise ValueError(
                f"{self.generator} with depth {depth} needs an image_size that is a multiple of "
                f"{2**depth} and at least {least}, not {image_size}; change one of them"
            )
        if not self.discriminator_backbone and image_size >> self.discriminator_depth < 3:
            raise ValueError(f"{image_size} pixels are too few for discriminator_depth; lower it")

    def discriminator_network(self) -> BackboneSettings | None:
        name, weights = self.discriminator_backbone, self.discriminator_weights
        return BackboneSettings(backbone=name, weights=weights) if name else None

    def kid_network(self) -> BackboneSettings:
        return BackboneSettings(backbone=self.kid_backbone, weights=self.kid_weights)
