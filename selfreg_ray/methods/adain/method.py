import functools
from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.methods import (
    Context,
    Draws,
    Evaluation,
    Images,
    Method,
    Modes,
    Role,
    Settings,
    Step,
    WeightsFile,
    infer,
    load_weights,
    log_range,
    place,
    random_crop,
    read_weights,
    setting,
    timm_model,
)
from selfreg_ray.methods.adain.losses import adain, statistics, style_loss
from selfreg_ray.methods.adain.networks import Stylizer
from selfreg_ray.methods.adain.styles import StyleBank

# The objective weighs style by the paper's value whatever a trial trains with; the training
# loss itself would reward the smallest lambda_s.
SCORING_LAMBDA_S = 10
HELD_OUT_IMAGES = 256


class StylizerSettings(Settings):
    """What `adain` and `selfreg` both say about the encoder and the decoder."""

    lambda_s: float = setting(10, "Weight of the style loss.", gt=0, search=log_range(1, 50))
    encoder: Literal["vgg16", "vgg19", "random"] = setting(
        "vgg16", "The frozen encoder. VGG's weights are downloaded; random needs none."
    )
    encoder_depth: int = setting(
        4, "Level at which the encoder is cut: 4 is relu4_1. Small images want 1 or 2.", ge=1, le=4
    )
    encoder_width: int = setting(
        16, "Channels of the random encoder's first level.", ge=1, when={"encoder": "random"}
    )
    encoder_weights: WeightsFile = setting(
        None,
        "A file of VGG's weights, instead of the download.",
        when={"encoder": ["vgg16", "vgg19"]},
    )
    unpool: bool = setting(True, "Decode by unpooling; false is plain AdaIN's upsampling.")
    style_crops: int = setting(4096, "Size of the fixed bank of style crops.", ge=1)

    def check_size(self, image_size: int) -> None:
        if image_size <= 2 ** (self.encoder_depth - 1):
            raise ValueError(f"{image_size} pixels leave nothing at encoder_depth; lower it")


class AdaINSettings(StylizerSettings):
    epochs: int = setting(20, "Rounds of epoch_steps. Each ends with a score.", ge=1)
    epoch_steps: int | None = setting(5000, "Steps an epoch.", ge=1)
    batch_size: int = setting(16, "Images a step, over all workers together.", ge=1)
    lr: float = setting(1e-4, "Learning rate of Adam.", gt=0, search=log_range(3e-5, 1e-3))


class AdaIN(Method[AdaINSettings]):
    """A decoder that redraws any image in the style of any picture."""

    settings_type = AdaINSettings
    roles: ClassVar = {"contents": Role(scale=2), "styles": Role(scale=2)}
    model: Stylizer

    def __init__(self, settings: AdaINSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.contents, held_out = context.split(context.data["contents"])
        self.held_out = held_out.sample(HELD_OUT_IMAGES)
        self.epoch_size = len(self.contents)
        self.model = Stylizer(
            encoder=settings.encoder,
            depth=settings.encoder_depth,
            width=settings.encoder_width,
            unpool=settings.unpool,
            image_size=context.image_size,
            load_size=context.image_size,
        )
        if url := settings.encoder_weights:
            load_weights(self.model.encoder, read_weights(url), url, part=True)
        elif settings.encoder != "random":
            name = f"{settings.encoder}.tv_in1k"
            load_weights(self.model.encoder, timm_model(name, True).state_dict(), name, part=True)
        place(self.model, context.device)
        styles, unseen = context.split(context.data["styles"])
        self.styles = StyleBank(self.model, styles, settings.style_crops, keep_pixels=False)
        self.unseen_styles = StyleBank(self.model, unseen, HELD_OUT_IMAGES)
        self.optimizer = torch.optim.Adam(self.model.decoder.parameters(), settings.lr, fused=True)

    def draw(self, images: Tensor, bank: StyleBank, draws: Draws) -> tuple[Tensor, Tensor]:
        """A crop of each image, and the number of a style for it."""
        crops = random_crop(images, self.context.image_size, draws)
        return crops, draws.integers(len(images), bank.count)

    def losses(self, bank: StyleBank, images: Tensor, chosen: Tensor) -> dict[str, Tensor]:
        style = [level.rows(chosen) for level in bank.levels]
        levels, poolings = self.model.encode(images)
        target = adain(levels[-1], style[-1])
        redrawn, _ = self.model.encode(self.model.decode(target, poolings))
        content = functional.mse_loss(redrawn[-1], target)
        styled = style_loss([statistics(level) for level in redrawn], style)
        return {
            "loss": content + self.settings.lambda_s * styled,
            "content": content,
            "style": styled,
        }

    def step(self, step: Step) -> dict[str, Tensor]:
        drawn = self.draw(step.images(self.contents), self.styles, step.random)
        return step.minimise(self.optimizer, functools.partial(self.losses, self.styles), *drawn)

    def evaluate(self, epoch: int) -> Evaluation:
        def both(images: Tensor, draws: Draws) -> Tensor:
            found = self.losses(self.unseen_styles, *self.draw(images, self.unseen_styles, draws))
            return torch.stack([found["content"], found["style"]]).expand(len(images), 2)

        content, style = infer(both, self.held_out, self.context.workers).mean(0).tolist()
        total = content + SCORING_LAMBDA_S * style
        return Evaluation({"held_out_loss": total, "content_loss": content, "style_loss": style})

    def pictures(self) -> dict[str, Tensor]:
        contents = self.model.prepare(self.context.first(self.held_out))
        styles = self.unseen_styles.pixels(torch.arange(len(contents)))
        return {"restyled": torch.stack([contents, styles, self.model(contents, styles)])}

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        return {"held_out_loss": "min", "content_loss": "min", "style_loss": "min"}

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        small = {"encoder_depth": 2, "epochs": 4, "epoch_steps": 50, "batch_size": 4}
        return {} if has_gpu else small | {"style_crops": 256}

    @classmethod
    def check(cls, settings: AdaINSettings, image_size: int) -> None:
        settings.check_size(image_size)
