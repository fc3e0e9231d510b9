"""Index of the first maximum of each row, with 32 lanes striding over it. `broken` settles a tie in favour of
the lowest lane, which is not the lowest index once a row is longer than 32. Constant rows are still right."""

import torch
from torch import Tensor

SOURCE = "NVIDIA/TensorRT-Model-Connect#1157"
LANES = 32


def _per_lane(x):
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % LANES), value=-torch.inf)
    best, step = padded.unflatten(-1, (padded.shape[-1] // LANES, LANES)).max(-2)
    return best, step * LANES + torch.arange(LANES)


@torch.library.custom_op("a_argmax_ties::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    best, index = _per_lane(x)
    winner = index.gather(-1, best.argmax(-1, keepdim=True)).squeeze(-1)
    return index.new_empty(x.shape[:-1]).copy_(winner)


@torch.library.custom_op("a_argmax_ties::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    best, index = _per_lane(x)
    winner = index.masked_fill(best < best.amax(-1, keepdim=True), x.shape[-1]).amin(-1)
    return index.new_empty(x.shape[:-1]).copy_(winner)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape[:-1], dtype=torch.int64)


def reference(x):
    if x.dim() < 1 or x.shape[-1] == 0 or not x.is_floating_point() or x.isnan().any():
        raise ValueError("expected non-empty float rows without NaN")
    return x.argmax(-1)


def example():
    return (torch.randn(8, 32),)


def prove(op):
    x = torch.zeros(1, 40)
    x[0, [5, 33]] = 1.0
    torch.testing.assert_close(op(x), reference(x))
