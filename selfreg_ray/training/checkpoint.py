"""Models and training state as safetensors. Nothing is pickled."""

import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.optim import Optimizer

from selfreg_ray.errors import InputError
from selfreg_ray.methods import Method, Model
from selfreg_ray.methods.backbones import fixed_seed
from selfreg_ray.methods.context import place
from selfreg_ray.methods.registry import model_type


def dump_model(model: Model) -> bytes:
    """The weights, with the type and the arguments that rebuild the model in the header."""
    header = {"model": json.dumps({"type": model.type_name(), "config": model.config})}
    return _dump(model.weights().state_dict(), header)


def restore_model(content: bytes, device: torch.device) -> Model:
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        described = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["model"])
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"the model's file is damaged, or not one of ours: {error}") from None
    with fixed_seed():  # Leaves the caller's random state alone.
        model = model_type(described["type"])(**described["config"])
    model.weights().load_state_dict(tensors)
    return place(model, device).eval().requires_grad_(False)


def dump_state(method: Method[Any]) -> bytes:
    tensors = {f"module/{key}": value for key, value in method.state_dict().items()}
    for name, optimizer in _optimizers(method).items():
        for index, state in optimizer.state_dict()["state"].items():
            for key, value in state.items():
                if value is not None:
                    tensors[f"{name}/{index}/{key}"] = torch.as_tensor(value)
    return _dump(tensors, None)


def restore_state(method: Method[Any], tensors: dict[str, Tensor]) -> None:
    groups: dict[str, dict[str, Tensor]] = {}
    for path, tensor in tensors.items():
        group, _, key = path.partition("/")
        groups.setdefault(group, {})[key] = tensor
    method.load_state_dict(groups.get("module", {}))
    for name, optimizer in _optimizers(method).items():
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


def _optimizers(method: Method[Any]) -> dict[str, Optimizer]:
    return {name: value for name, value in vars(method).items() if isinstance(value, Optimizer)}


def _dump(tensors: dict[str, Tensor], header: dict[str, str] | None) -> bytes:
    copies = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, header)
