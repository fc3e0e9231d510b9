"""Gated SiLU. For a single token, `broken` writes into a persistent buffer and returns it, so the next call of the
same width overwrites the earlier result."""

import torch
import torch.nn.functional as F
from torch import Tensor

_buffers = {}


@torch.library.custom_op("h_state_decode_output_buffer::broken", mutates_args=())
def broken(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    if gate.shape[0] == 1:
        out = _buffers.setdefault((gate.shape, gate.dtype), out).detach()
    return out.copy_(F.silu(gate.double()) * up.double())


@torch.library.custom_op("h_state_decode_output_buffer::fixed", mutates_args=())
def fixed(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    return out.copy_(F.silu(gate.double()) * up.double())


@broken.register_fake
@fixed.register_fake
def _(gate, up):
    return gate.new_empty(gate.shape)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(gate, up):
    if not (gate.dim() == 2 and gate.shape == up.shape and _bounded(gate, up)):
        raise ValueError("expected bounded matrices of one shape")
    return (gate.double() * gate.double().sigmoid() * up.double()).to(gate.dtype)


def example():
    return torch.randn(8, 16), torch.randn(8, 16)


def prove(op):
    x = torch.ones(1, 4)
    first = op(x, x)
    op(x, -x)
    torch.testing.assert_close(first, reference(x, x))
