"""Models and training state as safetensors. Nothing is pickled."""

import json
from collections.abc import Iterator
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from selfreg_ray.errors import Damaged, InputError
from selfreg_ray.methods import Method, Model
from selfreg_ray.methods.backbones import fixed_seed
from selfreg_ray.methods.classifier import Classifier
from selfreg_ray.methods.context import place
from selfreg_ray.methods.fixed import Split, Trunk
from selfreg_ray.methods.registry import model_type
from selfreg_ray.store.files import Folder
from selfreg_ray.store.run import RunFolder
from selfreg_ray.store.tensors import model_header, trunk_file

_MODULE_FIELDS = frozenset(vars(nn.Module()))
# Trunks that this process has read, which every model of a search then shares.
_splits: dict[tuple[str, torch.device], Split] = {}


def dump_model(model: Model, whole: bool = False) -> bytes:
    """The weights, with the type and the arguments that rebuild the model in the header.

    Unless `whole`, a trunk is only named there: `store_trunk` puts it into the run once.
    """
    header = {"type": model.type_name(), "config": model.config}
    state = model.weights().state_dict()
    if isinstance(model, Classifier) and model.split and not whole:
        header["trunk"], state = model.trunk.digest, _trained_state(model)
    return _dump(state, {"model": json.dumps(header)})


def store_trunk(model: Model, run: Folder) -> None:
    if isinstance(model, Classifier) and model.split:
        name = trunk_file(model.trunk.digest)
        if not run.exists(name):
            run.write(name, _dump(model.trunk.state_dict(), None))


def read_model(run: RunFolder, name: str, device: torch.device) -> Model:
    return restore_model(run.read_stored(name), device, run, name)


def restore_model(
    content: bytes, device: torch.device, run: RunFolder | None = None, name: str = ""
) -> Model:
    """`content` is the file `name` of `run`, which also holds the trunk if the file names one."""
    label = f"{run.url}/{name}" if run else "the model's file"
    tensors = _load(content, label)
    if not (header := model_header(content)):
        raise InputError(f"{label} is not one of our models")
    key = header.get("trunk", ""), device
    known: dict[str, Any] = {"split": _splits[key]} if key in _splits else {}
    kind = model_type(header["type"])
    config, tensors = kind.upgraded(header["config"], tensors)
    with fixed_seed():  # Leaves the caller's random state alone.
        model: Any = kind(**cast(dict[str, Any], config), **known)
    if key[0] and not known:
        assert run
        name = trunk_file(key[0])
        model.trunk.load_state_dict(_load(run.read_stored(name), f"{run.url}/{name}"))
        _splits.clear()
        _splits[key] = model.split
    if key[0]:
        _load_trained(model, tensors)
    else:
        model.weights().load_state_dict(tensors)
    return place(model, device).eval().requires_grad_(False)


def _load(content: bytes, name: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise Damaged(f"{name} is damaged: {error}") from None


def _trained_state(module: nn.Module) -> dict[str, Tensor]:
    fixed = tuple(f"{name}." for name, part in module.named_modules() if isinstance(part, Trunk))
    return {key: value for key, value in module.state_dict().items() if not key.startswith(fixed)}


def _load_trained(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    if differing := tensors.keys() ^ _trained_state(module).keys():
        raise RuntimeError(f"the stored weights and the network differ in {min(differing)}")
    module.load_state_dict(tensors, strict=False)


def dump_state(method: Method[Any]) -> bytes:
    tensors = {f"module/{key}": value for key, value in _trained_state(method).items()}
    for name, optimizer in optimizers(method).items():
        for index, state in optimizer.state_dict()["state"].items():
            for key, value in state.items():
                if value is not None:
                    tensors[f"{name}/{index}/{key}"] = torch.as_tensor(value)
    return _dump(tensors, None)


def restore_state(method: Method[Any], tensors: dict[str, Tensor]) -> None:
    groups: dict[str, dict[str, Tensor]] = {}
    for path, tensor in tensors.items():
        group, _, key = path.partition("/")
        attribute, dot, rest = key.partition(".")
        key = method.former_names.get(attribute, attribute) + dot + rest
        groups.setdefault(method.former_names.get(group, group), {})[key] = tensor
    _load_trained(method, groups.get("module", {}))
    for name, optimizer in optimizers(method).items():
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for path, tensor in groups.get(name, {}).items():
            index, key = path.split("/")
            parameter = parameters[int(index)]
            if tensor.dim() == 4 and tensor.shape == parameter.shape:
                # Fused optimizers walk memory in order, so moments need their weights' layout.
                tensor = torch.empty_like(parameter).copy_(tensor)
            state.setdefault(int(index), {})[key] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def optimizers(method: Method[Any]) -> dict[str, Optimizer]:
    """Every optimizer among the attributes of the method and its modules, also in containers."""
    found: dict[str, Optimizer] = {}

    def visit(name: str, value: Any) -> None:
        if isinstance(value, Optimizer) and value not in found.values():
            found[name] = value
        elif isinstance(value, dict | list | tuple) and name.count(".") < 8:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, Optimizer | dict | list | tuple):
                    visit(f"{name}.{key}".replace("/", "."), item)

    for path, module in _trained_modules(method):
        for name, value in vars(module).items():
            if isinstance(value, Optimizer) or name not in _MODULE_FIELDS:
                visit(f"{path}{name}", value)
    return found


def _trained_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in module.named_children():
        if not isinstance(child, Trunk):
            yield from _trained_modules(child, f"{path}{name}.")


def _dump(tensors: dict[str, Tensor], header: dict[str, str] | None) -> bytes:
    copies = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, header)
