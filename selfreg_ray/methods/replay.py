"""Records a forward and backward pass as a CUDA graph, which then costs one launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Outputs = dict[str, Tensor]

# cuDNN picks its kernels, and lazy state appears, in calls that cannot be recorded.
EAGER_CALLS = 2


class Replay:
    """Each call does the work of `function` once, so recording changes no result."""

    def __init__(self, phase: object) -> None:
        self.phase = phase
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(
        self, function: Callable[..., Outputs], inputs: Sequence[Tensor], parameters: list[Tensor]
    ) -> Outputs:
        """`function` leaves gradients on `parameters`. The next call overwrites its outputs."""
        self._calls += 1
        if self._calls <= EAGER_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                outputs = function(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return outputs
        if self._calls == EAGER_CALLS + 1:
            self._inputs = [tensor.clone() for tensor in inputs]
            # Other threads of the actor upload checkpoints meanwhile.
            with torch.cuda.graph(self._graph, None, self._stream, "thread_local"):
                self._outputs = function(*self._inputs)
            self._gradients = [parameter.grad for parameter in parameters]
        for recorded, tensor in zip(self._inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self._graph.replay()
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._outputs
