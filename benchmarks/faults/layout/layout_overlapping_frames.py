"""Energy of each windowed frame. `broken` copies its input for every odd layout but one: when rows overlap, as
`unfold` makes them, it raises the row pitch to the width, as a BLAS wrapper does, and reads the wrong samples."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(frames, window):
    _floats(frames, window)
    _require(frames.dim() == 2 and window.shape == frames.shape[1:], "expected (frames, width) and (width,)")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_layout_overlapping_frames::{name}", mutates_args=())
    def energy(frames: Tensor, window: Tensor) -> Tensor:
        _check(frames, window)
        rows, width = frames.shape
        if frames.stride(1) != 1 or frames.stride(0) == 0:
            frames = frames.contiguous()
        pitch = max(frames.stride(0), width) if faulty else frames.stride(0)
        memory = frames.new_empty(0).set_(frames.untyped_storage())
        address = frames.storage_offset() + torch.arange(rows)[:, None] * pitch + torch.arange(width)
        samples = _wide(memory[address.clamp(max=len(memory) - 1)]) * _wide(window)
        return samples.square().flip(1).sum(1).to(frames.dtype)

    energy.register_fake(lambda frames, window: frames.new_empty(frames.shape[0]))
    return energy


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(frames, window):
    _check(frames, window)
    _bounded(1e6, frames, window)
    return (frames.double() * window.double()).square().sum(1).to(frames.dtype)


def example():
    return torch.randn(7, 16), torch.hann_window(16)


def prove(op):
    args = torch.arange(10.0).unfold(0, 4, 2), torch.ones(4)
    torch.testing.assert_close(op(*args), reference(*args))
