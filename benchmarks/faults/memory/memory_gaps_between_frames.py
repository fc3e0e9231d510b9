"""Overlap-add of frames at a given hop. `broken` does not clear its output: each frame adds to the part it shares
with the last and stores the rest, so a hop longer than a frame leaves the gaps unwritten."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _shape(frames, hop):
    return *frames.shape[:-2], (frames.shape[-2] - 1) * hop + frames.shape[-1]


def _make(name, allocate):
    @torch.library.custom_op(f"memory_gaps_between_frames::{name}", mutates_args=())
    def overlap_add(frames: Tensor, hop: int) -> Tensor:
        out = allocate(_shape(frames, hop), dtype=torch.promote_types(frames.dtype, torch.float32))
        size = frames.shape[-1]
        for i, frame in enumerate(frames.unbind(-2)):
            start, shared = i * hop, max(size - hop, 0) if i else 0
            out[..., start : start + shared] += frame[..., :shared]
            out[..., start + shared : start + size] = frame[..., shared:]
        return out.to(frames.dtype)

    def save(ctx, inputs, output):
        ctx.size, ctx.hop = inputs[0].shape[-1], inputs[1]

    def backward(ctx, grad):
        count = (grad.shape[-1] - ctx.size) // ctx.hop + 1
        starts = torch.arange(count, device=grad.device) * ctx.hop
        return grad[..., starts[:, None] + torch.arange(ctx.size, device=grad.device)], None

    overlap_add.register_fake(lambda frames, hop: frames.new_empty(_shape(frames, hop)))
    overlap_add.register_autograd(backward, setup_context=save)
    return overlap_add


broken = _make("broken", torch.empty)
fixed = _make("fixed", torch.zeros)


def reference(frames, hop):
    if frames.dim() < 2 or 0 in frames.shape[-2:] or not 1 <= hop <= 1024:
        raise ValueError("expected non-empty frames (..., count, size) and a hop from 1 to 1024")
    if not frames.is_floating_point() or not (frames.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    at = (torch.arange(frames.shape[-2])[:, None] * hop + torch.arange(frames.shape[-1])).flatten()
    out = torch.zeros(*frames.shape[:-2], int(at[-1]) + 1, dtype=torch.float64)
    return out.index_add(-1, at, frames.double().flatten(-2)).to(frames.dtype)


def example():
    return torch.randn(2, 6, 16), 4


def prove(op):
    args = torch.ones(2, 2), 3
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # fills fresh memory with NaN
    try:
        actual = op(*args)
    finally:
        torch.set_deterministic_debug_mode(previous)
    torch.testing.assert_close(actual, reference(*args))
