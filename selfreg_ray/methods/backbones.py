"""Any timm backbone, a small CNN or a user's own module, with the normalisation it expects."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, cast

import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from selfreg_ray.errors import InputError, Outage
from selfreg_ray.methods import own_code
from selfreg_ray.methods.weights import load_weights, read_weights, weights_file
from selfreg_ray.spec.settings import Settings, hint, setting

SMALL_CNN = "small_cnn"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TRANSFORMERS = ("vit", "deit", "beit", "eva", "swin", "cait", "xcit", "aimv2", "hiera", "former")


def pretrained_start(has_gpu: bool) -> str:
    """The name of the backbone that `selfreg init` proposes for such a machine."""
    return f"vit_{'base' if has_gpu else 'small'}_patch14_dinov2.lvd142m"


def is_transformer(name: str) -> bool:
    return any(word in own_code.short(name).lower() for word in _TRANSFORMERS)


def _is_timms(name: str) -> bool:
    return name != SMALL_CNN and not own_code.is_own(name)


def _known_backbone(name: str) -> str:
    if _is_timms(name):
        import timm

        if not timm.is_model(name):
            advice = hint(name, [SMALL_CNN, *timm.list_models()])
            if not advice.endswith("?"):
                advice = f"use {SMALL_CNN}, a model of timm's or FILE.py:Class"
            raise ValueError(f"no backbone '{name}'; {advice}")
        try:
            timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise ValueError(error) from None
    return name


def _existing(url: str | None) -> str | None:
    try:
        return url and weights_file(url) and url
    except Outage as error:
        raise ValueError(error) from None


# Types for settings: a backbone that exists, and a file, export or run that holds weights.
BackboneName = Annotated[str, AfterValidator(functools.cache(_known_backbone))]
WeightsFile = Annotated[str | None, AfterValidator(functools.cache(_existing))]


def starts_trained(values: Mapping[str, Any]) -> bool:
    return bool(values["weights"] or (values["pretrained"] and values["backbone"] != SMALL_CNN))


class BackboneSettings(Settings):
    """The settings that name a backbone and the weights that it starts from."""

    backbone: BackboneName = setting(
        "resnet50.tv_in1k", "Any model of timm's, small_cnn, or your own FILE.py:Class."
    )
    backbone_args: dict[str, object] = setting(
        {}, "Keyword arguments for the backbone; small_cnn takes width and stride."
    )
    pretrained: bool = setting(
        True, "Start from timm's weights. For your own backbone, say true if it loads its own."
    )
    weights: WeightsFile = setting(
        None, "A .safetensors or .pth file, an export or a run to start the backbone from."
    )

    @classmethod
    def defaults(cls, given: dict[str, object]) -> dict[str, object]:
        own = {"pretrained": False} if own_code.is_own(given.get("backbone")) else {}
        return super().defaults(given) | own

    @property
    def starts_trained(self) -> bool:
        """Whether it starts from weights that have been trained."""
        return starts_trained(vars(self))


class Normalise(nn.Module):
    """Standardises each channel of N,3,H,W, by default with ImageNet's statistics."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        """`mean` and `std` have a number for each channel."""
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def undo(self, images: Tensor) -> Tensor:
        """The reverse, back to RGB."""
        return torch.addcmul(self.mean, images, self.std)


class SmallCNN(nn.Sequential):
    """Five convolutions for images of about 32 pixels; `stride` 1 suits those of 16."""

    def __init__(self, width: int = 32, stride: int = 2) -> None:
        plan = [(1, 5, stride), (2, 3, 2), (2, 3, 1), (4, 3, 2), (4, 3, 1)]
        layers: list[nn.Module] = []
        channels = 3
        for factor, kernel, step in plan:
            convolution = nn.Conv2d(channels, factor * width, kernel, step, kernel // 2, bias=False)
            channels = factor * width
            layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.num_features = channels


def pooled(values: Tensor) -> Tensor:
    """One vector an image, from that or from feature maps shaped N,C,H,W."""
    return values.mean((2, 3)) if values.dim() == 4 else values


class Backbone(nn.Module):
    """From RGB in 0..1, shaped N,3,H,W, to features shaped N,width.

    Attributes:
        body: The module as its maker builds it.
        width: The number of features.

    >>> import torch
    >>> Backbone("small_cnn", {"width": 4}, None, side=16)(torch.rand(2, 3, 16, 16)).shape
    torch.Size([2, 16])
    """

    def __init__(
        self, name: str, arguments: dict[str, object], start: BackboneSettings | None, side: int
    ) -> None:
        """Builds the backbone `name` with `arguments`, for images of that `side`.

        `start` says which weights to load. With None they are random, as suits a stored model.
        """
        super().__init__()
        args: dict[str, Any] = arguments
        self.body: Any
        self.normalise, version = Normalise(), None
        try:
            if name == SMALL_CNN:
                self.body = SmallCNN(**args)
            elif own_code.is_own(name):
                factory, version = own_code.backbone(name)
                self.body = factory(**args)
            else:
                pretrained = bool(start and start.pretrained and not start.weights)
                self.body = timm_model(name, pretrained, num_classes=0, **args)
                config = self.body.pretrained_cfg
                self.normalise = Normalise(config["mean"], config["std"])
        except TypeError as error:
            raise InputError(f"params.backbone_args: {error}") from None
        self.description = own_code.short(name), args, version
        self.width = self._width(name, side)
        if start and start.weights:
            load_weights(self.body, read_weights(start.weights, (name, args)), start.weights)

    def _width(self, name: str, side: int) -> int:
        if not own_code.is_own(name):
            return int(getattr(self.body, "head_hidden_size", self.body.num_features))
        if not isinstance(self.body, nn.Module):
            raise InputError(f"params.backbone: {name} gives no torch.nn.Module")
        with torch.no_grad():
            output = self.eval().body(torch.zeros(2, 3, side, side))
        self.train()
        if not isinstance(output, Tensor) or output.dim() not in (2, 4):
            raise InputError(f"params.backbone: {name} must return a tensor of N,C or N,C,H,W")
        return output.shape[1]

    def forward(self, images: Tensor) -> Tensor:
        try:
            return pooled(self.body(self.normalise(images)))
        except (RuntimeError, ValueError) as error:
            if "more than 1 value per channel" in str(error):
                raise InputError(
                    "params.batch_size: this backbone's BatchNorm needs two images a worker"
                ) from None
            if "size is too small" in str(error) or "greater than actual input" in str(error):
                raise InputError(
                    f"data.image_size: {images.shape[-1]} pixels are too few for this backbone"
                ) from None
            raise


def sized_args(
    settings: BackboneSettings, image_size: int, **if_sized: object
) -> dict[str, object]:
    """`backbone_args`, with the image size for models, such as ViTs, that are built for one."""
    if _is_timms(settings.backbone):
        import timm

        config = timm.get_pretrained_cfg(settings.backbone)
        if config and config.fixed_input_size:
            return {"img_size": image_size, **if_sized, **settings.backbone_args}
    return settings.backbone_args


def timm_model(name: str, pretrained: bool, **args: object) -> nn.Module:
    """`timm.create_model`, which downloads the weights once, or says clearly that it cannot."""
    import timm
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    # timm would ask the Hub for a newer file each time that a trial starts or goes on.
    config = timm.get_pretrained_cfg(name) if pretrained and timm.is_model(name) else None
    if config and config.hf_hub_id and not config.hf_hub_filename:
        file = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        if isinstance(file, str):
            args = {"pretrained_cfg_overlay": {"file": file, "custom_load": False}} | args
    try:
        return timm.create_model(name, pretrained=pretrained, **cast(dict[str, Any], args))
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise InputError(
            f"the weights of {name} could not be downloaded ({type(error).__name__}); "
            "check the connection, or give a weights file"
        ) from None


@contextlib.contextmanager
def fixed_seed() -> Iterator[None]:
    """For random networks that must be the same in every trial."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def frozen_backbone(settings: BackboneSettings, image_size: int) -> Backbone:
    """A feature extractor. Untrained, it is a fixed random projection that keeps its scale."""
    with fixed_seed():
        args = sized_args(settings, image_size)
        backbone = Backbone(settings.backbone, args, settings, image_size)
        if not settings.starts_trained and not own_code.is_own(settings.backbone):
            for module in backbone.modules():
                if isinstance(module, nn.Conv2d):
                    nn.init.kaiming_normal_(module.weight)
    return backbone.eval().requires_grad_(False)
