"""Network calls as CUDA graphs. A large GPU executes a UNet's thousands of kernels faster than Python launches them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _capture_graph(function: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Capture `function` in a CUDA graph that allocates from `pool`, and return a function that replays it."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # cuDNN and cuBLAS initialize in a warm-up run, which cannot be captured.
    with torch.cuda.graph(graph, pool, stream):
        static_output = function()

    def replay() -> Tensor:
        graph.replay()
        return static_output.clone()  # The graphs share a memory pool, so the next replay may overwrite the output.

    return replay


class _CapturedGraph(NamedTuple):
    static_inputs: list[Tensor]
    replay: Callable[[], Tensor]

    @torch.no_grad()
    def run(self, *inputs: Tensor) -> Tensor:
        """Copy `inputs` into the graph's input buffers, and replay it."""
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        return self.replay()


class CudaGraphRunner:
    """Calls a network whose parameters change only in place. Only the first input receives a gradient.

    The backward pass runs the network again, so the activations of only one call are in memory at a time.
    """

    def __init__(self, network: torch.nn.Module) -> None:
        self._network = network
        self._parameters = dict(network.named_parameters())
        self._pool: Any = None
        self._graphs: dict[Any, _CapturedGraph] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        trainable = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        output = self._get_graph(self._compute_output, (), inputs).run(*inputs)
        needs_gradient = torch.is_grad_enabled() and (trainable or inputs[0].requires_grad)
        if not needs_gradient:
            return output
        backward_graph = self._get_graph(self._compute_gradients, tuple(trainable), (output, *inputs))

        def compute_gradients(output_gradient: Tensor) -> Tensor:
            return backward_graph.run(output_gradient, *inputs)

        return _AttachGradient.apply(output, compute_gradients, inputs[0], *trainable.values())

    def _compute_output(self, trainable_names: tuple[str, ...], *inputs: Tensor) -> Tensor:
        return self._network(*inputs)[0]

    @torch.enable_grad()
    def _compute_gradients(
        self, trainable_names: tuple[str, ...], output_gradient: Tensor, first_input: Tensor, *other_inputs: Tensor
    ) -> Tensor:
        """Return the flattened and concatenated gradients of `first_input` and the trainable parameters."""
        # New leaves are needed, because the parameters' own autograd nodes belong to a stream that is not captured.
        leaves = {name: self._parameters[name].detach().requires_grad_() for name in trainable_names}
        first_input = first_input.detach().requires_grad_()
        output = torch.func.functional_call(self._network, leaves, (first_input, *other_inputs))[0]
        gradients = torch.autograd.grad(output, [first_input, *leaves.values()], output_gradient)
        return torch.cat([gradient.flatten().float() for gradient in gradients])

    @torch.no_grad()
    def _get_graph(
        self, function: Callable[..., Tensor], trainable_names: tuple[str, ...], example_inputs: tuple[Tensor, ...]
    ) -> _CapturedGraph:
        """Return the graph of `function` for these trainable parameters and input shapes, capturing it on first use."""
        key = (function.__name__, trainable_names, *(tensor.shape for tensor in example_inputs))
        if key not in self._graphs:
            static_inputs = [tensor.clone() for tensor in example_inputs]
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            replay = _capture_graph(partial(function, trainable_names, *static_inputs), self._pool)
            self._graphs[key] = _CapturedGraph(static_inputs, replay)
        return self._graphs[key]


class _AttachGradient(torch.autograd.Function):
    """Connects an `output` that was computed outside autograd to its `sources`, through `compute_gradients`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, compute_gradients: Callable[[Tensor], Tensor], *sources: Tensor) -> Tensor:
        ctx.compute_gradients = compute_gradients
        ctx.shapes = [source.shape for source in sources]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.compute_gradients(output_gradients[0]).split([shape.numel() for shape in ctx.shapes])
        return None, None, *(gradient.view(shape) for gradient, shape in zip(gradients, ctx.shapes, strict=True))
