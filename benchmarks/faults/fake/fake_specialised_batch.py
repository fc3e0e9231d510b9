"""Gated ReLU over the two halves of each row. The fake of `broken` reads the batch size with len(), which
forces a plain int: values stay right, but every new batch size needs a new graph."""

import torch
from torch import Tensor

SOURCE = "vllm-project/vllm-ascend#11006"
COMPILE = True


def _gated_relu(x):
    half = x.shape[1] // 2
    return x.new_empty(len(x), half).copy_(x[:, :half].relu() * x[:, half:])


@torch.library.custom_op("a_specialised_batch::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return _gated_relu(x)


@broken.register_fake
def _(x):
    return x.new_empty(len(x), x.shape[1] // 2)


@torch.library.custom_op("a_specialised_batch::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return _gated_relu(x)


@fixed.register_fake
def _(x):
    return x.new_empty(x.shape[0], x.shape[1] // 2)


def reference(x):
    if x.dim() != 2 or x.shape[1] % 2 or not x.is_floating_point():
        raise ValueError("expected a float matrix of even width")
    gate, value = x.tensor_split(2, dim=1)
    return gate.relu() * value


def example():
    return (torch.randn(8, 32),)


def prove(op):
    graphs = []

    def counting_backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(lambda x: op(x), backend=counting_backend, dynamic=True, fullgraph=True)
    for batch in (3, 5, 7):
        compiled(torch.ones(batch, 16))
    assert len(graphs) == 1, f"{len(graphs)} graphs for one dynamic batch dimension"
