"""A linear layer that pads its rows to a tile, calls a kernel with a column-major result, and slices the padding off.
The fake of `broken` claims a row-major result, so a compiler plans the slice with the wrong strides."""

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

SOURCE = "pytorch/pytorch#114477"
TILE = 8


def _make(name, fake):
    @torch.library.custom_op(f"seed_fake_hides_transposed_output::{name}", mutates_args=())
    def kernel(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.mm(weight, x.t()).t()

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x

    kernel.register_fake(fake)
    kernel.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

    def linear(x, weight):
        rows = x.shape[0]
        padding = (TILE - rows % TILE) % TILE
        return kernel(F.pad(x, (0, 0, 0, padding)), weight)[:rows]

    return linear


broken = _make("broken", lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
fixed = _make("fixed", lambda x, weight: x.new_empty(weight.shape[0], x.shape[0]).t())


def reference(x, weight):
    return torch.mm(x, weight.t())


def example():
    return torch.randn(8, 16), torch.randn(16, 16)


def prove(op):
    args = torch.randn(3, 16), torch.randn(4, 16)
    real = op(*args)
    torch.testing.assert_close(real, reference(*args))
    with FakeTensorMode() as mode:
        fake = op(*map(mode.from_tensor, args))
    assert fake.stride() == real.stride(), f"fake {fake.stride()}, real {real.stride()}"
