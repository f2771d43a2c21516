"""ONNX and torch.export files, each loaded again and held against the checkpoint."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.methods import Model

FORMATS = ("safetensors", "onnx", "pt2")
TOLERANCE = 1e-4


def check_weights(model: Model, loaded: Model) -> float:
    graphs = zip(model.graphs().values(), loaded.graphs().values(), strict=True)
    return max(_compare("safetensors", model, graph, other) for graph, (other, _) in graphs)


def write_graphs(model: Model, folder: Path, formats: Sequence[str]) -> dict[str, float]:
    """Returns the largest difference from the checkpoint's outputs, for each file."""
    if "onnx" in formats and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs its extra; in the project's folder run pip install '.[onnx]'")
    differences = {}
    for name, graph in model.graphs().items() if {"onnx", "pt2"} & set(formats) else ():
        module, inputs = graph
        sides = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
        shapes = [{0: torch.export.Dim.DYNAMIC} | sides] * len(inputs)
        example = _images(len(inputs), 2, model.load_size + 5, model.load_size + 9)
        with _exporting(name):
            program = torch.export.export(module, example, dynamic_shapes=shapes)
        if "pt2" in formats:
            path = folder / f"{name}.pt2"
            with _exporting(path.name):
                torch.export.save(program, path)
                loaded = torch.export.load(path).module()
            differences[path.name] = _compare(path.name, model, graph, loaded)
        if "onnx" in formats:
            path = folder / f"{name}.onnx"
            with _exporting(path.name):
                converted = torch.onnx.export(
                    program, input_names=inputs, output_names=[model.output], verbose=False
                )
                assert converted
                converted.save(path)
            differences[path.name] = _compare(path.name, model, graph, _session(path, inputs))
    return differences


def _session(path: Path, inputs: list[str]) -> Callable[..., Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*images: Tensor) -> Tensor:
        feed = {name: batch.numpy() for name, batch in zip(inputs, images, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def _images(inputs: int, count: int, height: int, width: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(count)
    return tuple(torch.rand(count, 3, height, width, generator=generator) for _ in range(inputs))


@torch.no_grad()
def _compare(
    name: str, model: Model, graph: tuple[nn.Module, list[str]], loaded: Callable[..., Tensor]
) -> float:
    """Tries other batch and image sizes than were traced. Outputs past 1 count relatively."""
    side, largest = model.load_size, 0.0
    for shape in ((1, side, side), (3, side, side), (5, 2 * side, side + 3)):
        images = _images(len(graph[1]), *shape)
        expected = graph[0](*images)
        difference = float(
            (loaded(*images) - expected).abs().max() / expected.abs().max().clamp(min=1)
        )
        if not difference <= TOLERANCE:
            raise SearchError(
                f"{name} differs from the checkpoint by {difference:.2g}; not exported"
            )
        largest = max(largest, difference)
    return largest


@contextlib.contextmanager
def _exporting(name: str) -> Iterator[None]:
    """The exporters narrate and warn about their own internals; only a failure matters here."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        raise SearchError(f"{name} cannot be exported: {str(error)[:1000]}") from error
    finally:
        logging.disable(logging.NOTSET)
