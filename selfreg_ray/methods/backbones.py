"""Any timm backbone, or a small CNN, with the normalisation that it expects."""

import contextlib
import functools
import pickle
from collections.abc import Iterator
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from selfreg_ray.errors import InputError
from selfreg_ray.spec.settings import Settings, hint, setting
from selfreg_ray.store.files import open_url

SMALL_CNN = "small_cnn"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _known_backbone(name: str) -> str:
    if name != SMALL_CNN:
        import timm

        if not timm.is_model(name):
            advice = hint(name, [SMALL_CNN, *timm.list_models()])
            advice = advice if advice.endswith("?") else f"use {SMALL_CNN} or a model of timm's"
            raise ValueError(f"no backbone '{name}'; {advice}")
        try:
            timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise ValueError(error) from None
    return name


def _existing(url: str | None) -> str | None:
    if url is not None:
        fs, path = open_url(url)
        if not fs.isfile(path):
            raise ValueError(f"no such file: {url}")
    return url


BackboneName = Annotated[str, AfterValidator(functools.cache(_known_backbone))]
WeightsFile = Annotated[str | None, AfterValidator(_existing)]


class BackboneSettings(Settings):
    backbone: BackboneName = setting("resnet50.tv_in1k", "Any model of timm's, or small_cnn.")
    backbone_args: dict[str, Any] = setting(
        {}, "Keyword arguments for timm; small_cnn takes width and stride."
    )
    pretrained: bool = setting(True, "Start from timm's weights. small_cnn has none.")
    weights: WeightsFile = setting(None, "A .safetensors or .pth file to start the backbone from.")

    @property
    def starts_trained(self) -> bool:
        return bool(self.weights) or (self.pretrained and self.backbone != SMALL_CNN)


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any = IMAGENET_MEAN, std: Any = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def undo(self, images: Tensor) -> Tensor:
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


class Backbone(nn.Module):
    """From RGB in 0..1 to one vector an image. `body` is the module as timm builds it."""

    def __init__(self, name: str, args: dict[str, Any], start: BackboneSettings | None) -> None:
        super().__init__()
        self.body: Any
        try:
            if name == SMALL_CNN:
                self.body, self.normalise = SmallCNN(**args), Normalise()
            else:
                pretrained = bool(start and start.pretrained and not start.weights)
                self.body = timm_model(name, pretrained, num_classes=0, **args)
                config = self.body.pretrained_cfg
                self.normalise = Normalise(config["mean"], config["std"])
        except TypeError as error:
            raise InputError(f"params.backbone_args: {error}") from None
        self.width: int = getattr(self.body, "head_hidden_size", self.body.num_features)
        if start and start.weights:
            load_weights(self.body, read_weights(start.weights), start.weights)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(self.normalise(images))


def sized_args(settings: BackboneSettings, image_size: int, **if_sized: Any) -> dict[str, Any]:
    """`backbone_args`, with the image size for models, such as ViTs, that are built for one."""
    if settings.backbone != SMALL_CNN:
        import timm

        config = timm.get_pretrained_cfg(settings.backbone)
        if config and config.fixed_input_size:
            return {"img_size": image_size, **if_sized, **settings.backbone_args}
    return settings.backbone_args


def timm_model(name: str, pretrained: bool, **args: Any) -> Any:
    import timm
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return timm.create_model(name, pretrained=pretrained, **args)
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise InputError(
            f"the weights of {name} could not be downloaded ({type(error).__name__}); "
            "check the connection, or give a weights file"
        ) from None


def read_weights(url: str) -> dict[str, Tensor]:
    fs, path = open_url(url)
    try:
        with fs.open(path) as file:
            if path.endswith(".safetensors"):
                return safetensors.torch.load(file.read())
            state = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, safetensors.SafetensorError):
        raise InputError(f"{url} is not a file of tensors alone, in .safetensors or .pth") from None
    return {k.removeprefix("module."): v for k, v in state.get("state_dict", state).items()}


def load_weights(module: nn.Module, state: dict[str, Tensor], url: str) -> None:
    """A classifier's head may be left over, but nothing that the module needs may be missing."""
    wanted = {k: v for k, v in module.state_dict().items() if "num_batches_tracked" not in k}
    for key, tensor in wanted.items():
        if getattr(state.get(key), "shape", None) != tensor.shape:
            raise InputError(f"{url} is for another network: it has no {key} of {[*tensor.shape]}")
    module.load_state_dict({key: state[key] for key in wanted}, strict=False)


@contextlib.contextmanager
def fixed_seed() -> Iterator[None]:
    """For random networks that must be the same in every trial."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def frozen_backbone(settings: BackboneSettings, image_size: int) -> Backbone:
    """A feature extractor. Untrained, it is a fixed random projection that keeps its scale."""
    with fixed_seed():
        backbone = Backbone(settings.backbone, sized_args(settings, image_size), settings)
        if not settings.starts_trained:
            for module in backbone.modules():
                if isinstance(module, nn.Conv2d):
                    nn.init.kaiming_normal_(module.weight)
    return backbone.eval().requires_grad_(False)
