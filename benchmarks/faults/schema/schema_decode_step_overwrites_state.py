"""The recurrence h = decay * h + x from an optional initial state, returning every h; there is no reference.
For a single step `broken` calls a decoding kernel that updates the caller's state, which the schema calls read-only."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_schema_decode_step_overwrites_state::{name}", mutates_args=())
    def recur(x: Tensor, initial: Tensor | None = None, decay: float = 0.5) -> Tensor:
        _floats(x, *([] if initial is None else [initial]))
        _require(x.dim() == 3 and 0 <= decay <= 1, "expected (batch, steps, width) and a decay in [0, 1]")
        _require(initial is None or initial.shape == (x.shape[0], x.shape[2]), "expected a (batch, width) state")
        state = x.new_zeros(x.shape[0], x.shape[2]) if initial is None else initial
        out, h = x.new_empty(x.shape), state.double()
        for step in range(x.shape[1]):
            h = h * decay + x[:, step]
            out[:, step] = h
        if faulty and x.shape[1] == 1:
            state.copy_(h)
        return out

    recur.register_fake(lambda x, initial=None, decay=0.5: x.new_empty(x.shape))
    return recur


broken, fixed = _make("broken", True), _make("fixed", False)
reference = None


def example():
    return torch.randn(3, 9, 5), torch.randn(3, 5), 0.75


def prove(op):
    initial = torch.ones(2, 3)
    op(torch.ones(2, 1, 3), initial, 0.75)
    torch.testing.assert_close(initial, torch.ones(2, 3))
