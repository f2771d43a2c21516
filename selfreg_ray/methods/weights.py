"""Reads the weights that a backbone starts from: a file, or one of our exports or runs."""

import functools
import hashlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from selfreg_ray.data.reading.tree import stamp
from selfreg_ray.errors import InputError, Outage
from selfreg_ray.methods.own_code import short
from selfreg_ray.store.files import Folder, open_url
from selfreg_ray.store.run import RunFolder
from selfreg_ray.store.tensors import model_header, trunk_file

_EXPORTED = "model.safetensors"
# Where a file holds the network twice, these name the copy that is meant to be used.
_PREFERRED = ("teacher", "ema", "networks.0.")
# Tensors that belong to a network's body although no layer is named as they are.
_TOKENS = ("cls_token", "reg_token", "register_tokens", "dist_token")
_HEADS = ("head", "fc", "classifier")
_SIZE_ARGS = ("img_size", "dynamic_img_size")


def weights_file(url: str) -> str:
    """The file that `url` stands for. Raises `Outage` if there is none, as it may be away."""
    fs, path = open_url(url)
    if fs.isfile(path):
        return url
    if fs.isfile(f"{path}/run.json"):
        run = RunFolder(url)
        if not (winner := run.manifest().result):
            raise Outage(f"the run {url} has no winner; export a trial, and name that folder")
        return f"{url}/{run.record(winner).weights}"
    if fs.isfile(f"{path}/{_EXPORTED}"):
        return f"{url}/{_EXPORTED}"
    raise Outage(f"no such file, export or run: {url}")


def content_digest(url: str) -> str:
    file = weights_file(url)
    return _digest(file, stamp(*open_url(file)))


@functools.cache
def _digest(url: str, changed: str) -> str:
    fs, path = open_url(url)
    with fs.open(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def read_weights(
    url: str, backbone: tuple[str, dict[str, object]] | None = None
) -> dict[str, Tensor]:
    """Every tensor, by its dotted path. A model of ours must be of `backbone`, name and args."""
    fs, path = open_url(weights_file(url))
    try:
        if not path.endswith(".safetensors"):
            with fs.open(path) as file:
                return dict(_flattened(torch.load(file, map_location="cpu", weights_only=True)))
        content = fs.cat_file(path)
        tensors = safetensors.torch.load(content)
    except (pickle.UnpicklingError, RuntimeError, EOFError, safetensors.SafetensorError):
        raise InputError(f"{url} is not a file of tensors alone, in .safetensors or .pth") from None
    header = model_header(content)
    if header and backbone:
        _require_same(url, header["config"], *backbone)
    if header and header.get("trunk"):
        run = Folder(weights_file(url).rpartition("/checkpoints/")[0] or url)
        fixed = safetensors.torch.load(run.read(trunk_file(header["trunk"])))
        tensors |= {f"trunk.{key}": tensor for key, tensor in fixed.items()}
    return {key.replace("trunk.", "networks.0.backbone.", 1): v for key, v in tensors.items()}


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, item in value.items() if isinstance(value, Mapping) else ():
        if isinstance(item, Tensor):
            yield f"{prefix}{key}", item
        else:
            yield from _flattened(item, f"{prefix}{key}.")


def _require_same(url: str, config: dict[str, Any], name: str, args: dict[str, Any]) -> None:
    """Equal shapes do not make equal networks: a stride or the number of heads may differ."""

    def shape(name: str, args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        kept = {k: v for k, v in args.items() if k not in _SIZE_ARGS and "drop" not in k}
        return short(name).partition(".")[0], kept

    if "backbone" not in config:
        raise InputError(f"{url} holds no backbone")
    stored = shape(config["backbone"], config["backbone_args"])
    if stored != shape(name, args):
        raise InputError(
            f"{url} is for another network; set backbone to {config['backbone']} and "
            f"backbone_args to {stored[1]}"
        )


def load_weights(module: nn.Module, state: dict[str, Tensor], url: str, part: bool = False) -> None:
    """Nothing that the module needs may be missing, and only a head may be left over.

    With `part`, the module is the beginning of the file's network, and the rest is left over.
    """
    wanted = {k: v for k, v in module.state_dict().items() if "num_batches_tracked" not in k}
    prefix = _prefix(wanted, state, url)
    state = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
    if "pos_embed" in wanted and "pos_embed" in state:
        state["pos_embed"] = _resampled(state["pos_embed"], wanted["pos_embed"], module)
    for key, tensor in wanted.items():
        if getattr(state.get(key), "shape", None) != tensor.shape:
            raise InputError(f"{url} is for another network: it has no {key} of {[*tensor.shape]}")
    body = {key.partition(".")[0] for key in wanted}.difference(_HEADS).union(_TOKENS)
    derived = {name for name, _ in module.named_buffers()}
    for key in () if part else sorted(state.keys() - wanted.keys() - derived):
        if key.partition(".")[0] in body and state[key].is_floating_point():
            raise InputError(f"{url} is for another network: its {key} would be left unused")
    module.load_state_dict({key: state[key] for key in wanted}, strict=False)


def _prefix(wanted: Mapping[str, Tensor], state: Mapping[str, Tensor], url: str) -> str:
    """What wrappers have put before each key, such as `module.` or `teacher.backbone.`."""
    first = next(iter(wanted))
    found = [key.removesuffix(first) for key in state if f".{key}".endswith(f".{first}")]
    matches = {prefix: sum(prefix + key in state for key in wanted) for prefix in found}
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    best = [prefix for prefix in best if any(word in prefix for word in _PREFERRED)] or best
    if len(best) > 1:
        raise InputError(f"{url} holds the network under both '{best[0]}' and '{best[1]}'")
    return best[0] if best else ""


def _resampled(stored: Tensor, wanted: Tensor, module: Any) -> Tensor:
    """A ViT's position embeddings, for the module's image size."""
    from timm.layers import resample_abs_pos_embed

    if stored.dim() != 3 or stored.shape == wanted.shape or not hasattr(module, "patch_embed"):
        return stored
    tokens = 0 if getattr(module, "no_embed_class", False) else module.num_prefix_tokens
    if (max(stored.shape[1] - tokens, 0) ** 0.5) % 1:
        return stored
    return resample_abs_pos_embed(stored, module.patch_embed.grid_size, num_prefix_tokens=tokens)
