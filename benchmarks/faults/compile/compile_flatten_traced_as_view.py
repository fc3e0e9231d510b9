"""Shuffles channel groups and flattens each sample. The kernel of `broken` keeps a channels-last input's format
while its fake is contiguous, so tracing turns the flatten into a view that the real output cannot give."""

import torch
from torch import Tensor

COMPILE = True
SOURCE = None  # model-written, after no particular report


def _make(name, keeps_format):
    @torch.library.custom_op(f"compile_flatten_traced_as_view::{name}", mutates_args=())
    def shuffle(x: Tensor, groups: int) -> Tensor:
        last = keeps_format and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
        out = torch.empty_like(x, memory_format=torch.channels_last if last else torch.contiguous_format)
        channel = torch.arange(x.shape[1])
        return out.copy_(x[:, channel % groups * (x.shape[1] // groups) + channel // groups])

    shuffle.register_fake(lambda x, groups: x.new_empty(x.shape))
    return lambda x, groups: shuffle(x, groups).flatten(1)


broken = _make("broken", True)
fixed = _make("fixed", False)


def reference(x, groups):
    return x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2).flatten(1).clone()


def example():
    return torch.randn(2, 12, 4, 5), 3


def prove(op):
    torch.compiler.reset()
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    try:
        actual = torch.compile(op, backend="aot_eager", fullgraph=True)(x, 2)
    except (RuntimeError, ValueError) as error:
        raise AssertionError("fails only when compiled") from error
    torch.testing.assert_close(actual, reference(x, 2))
