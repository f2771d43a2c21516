"""Cuts a network into the part that stays fixed and the part that trains."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from selfreg_ray.errors import InputError

_ADVICE = "params.freeze: this backbone cannot be cut between its blocks; use 0 or 1"


def last_fixed(body: Any, share: float) -> str:
    """The last parameter in that share of the blocks. At least one is fixed, and one is not."""
    if hasattr(body, "group_matcher"):
        from timm.models import group_parameters

        # timm's first group is the stem, which goes with the first block.
        ends = [names[-1] for names in group_parameters(body, body.group_matcher()).values()][1:]
    else:
        ends = list(_block_ends(body, ""))
    if len(ends) < 2:
        raise InputError(_ADVICE)
    return ends[min(max(round(share * len(ends)), 1), len(ends) - 1) - 1]


def _block_ends(module: nn.Module, prefix: str) -> Iterator[str]:
    """A block is a child with weights. A norm belongs to the layer before it."""
    ends: list[str] = []
    for name, child in module.named_children():
        names = {f"{prefix}{name}.{key}": value.dim() for key, value in child.named_parameters()}
        if isinstance(child, nn.Sequential | nn.ModuleList):
            ends += _block_ends(child, f"{prefix}{name}.")
        elif names and ends and max(names.values()) == 1:
            ends[-1] = [*names][-1]
        elif names:
            ends.append([*names][-1])
    yield from ends


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        from timm import layers

        # Traced through, stochastic depth would keep the mode that it was traced in.
        kept = (*layers.get_notrace_modules(), layers.DropPath)
        return type(module) in kept or super().is_leaf_module(module, name)


@torch.no_grad()
def cut(body: nn.Module, last: str, side: int) -> tuple[nn.Module, nn.Module]:
    """Two modules that in turn do what `body` does, with its own layers and their names.

    The cut is the first place after the parameter `last` that a single batch of values crosses.
    """
    from timm import layers

    try:
        graph = _Tracer(autowrap_functions=tuple(layers.get_notrace_functions())).trace(body.eval())
    except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
        raise InputError(f"{_ADVICE} ({error})") from None
    nodes = list(graph.nodes)
    values, others = (_run(body, graph, torch.rand(count, 3, side, side)) for count in (2, 3))
    uses = [
        number
        for number, node in enumerate(nodes)
        if node.op in ("call_module", "get_attr") and f"{last}.".startswith(f"{node.target}.")
    ]
    for end in range(max(uses, default=len(nodes)) + 1, len(nodes) - 1):
        later = set(nodes[end:])
        crossing = [node for node in nodes[:end] if not later.isdisjoint(node.users)]
        varying = [node for node in crossing if not _same(values[node], others[node])]
        weights = [node for node in crossing if isinstance(values[node], nn.Parameter)]
        # An activation that works in place must stay with the values that it changes.
        if len(varying) == 1 and not weights and not _works_in_place(body, nodes[end]):
            constants = {node: values[node] for node in crossing if node is not varying[0]}
            return _front(body, nodes[:end], varying[0]), _back(
                body, nodes[end:], varying[0], constants
            )
    raise InputError(_ADVICE)


def _run(body: nn.Module, graph: fx.Graph, images: Tensor) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(body, garbage_collect_values=False, graph=graph)
    interpreter.run(images)
    return interpreter.env


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple | list):
        return all(itertools.starmap(_same, zip(one, other, strict=True)))
    return torch.equal(one, other) if isinstance(one, Tensor) else one == other


def _works_in_place(body: nn.Module, node: fx.Node) -> bool:
    layer = body.get_submodule(str(node.target)) if node.op == "call_module" else None
    return getattr(layer, "inplace", False)


def _front(body: nn.Module, nodes: list[fx.Node], result: fx.Node) -> nn.Module:
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result])
    return fx.GraphModule(body, graph)


def _back(
    body: nn.Module, nodes: list[fx.Node], given: fx.Node, constants: dict[fx.Node, Any]
) -> nn.Module:
    """`constants` do not depend on the images, as rotary position embeddings do not."""
    graph = fx.Graph()
    copies = constants | {given: graph.placeholder("inputs")}
    for number, (node, value) in enumerate(constants.items()):
        if isinstance(value, Tensor):
            body.register_buffer(f"constant_{number}", value)
            copies[node] = graph.get_attr(f"constant_{number}")
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(body, graph)
