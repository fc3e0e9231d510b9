"""Prefix sum in chunks of 96. `broken` carries only the previous chunk's own total, so a row is wrong from its
third chunk on."""

import torch


def _broken(x):
    out, carry = x.new_empty(x.shape), 0.0
    for start in range(0, x.shape[-1], 96):
        local = x[..., start : start + 96].double().cumsum(-1)
        out[..., start : start + 96] = local + carry
        carry = local[..., -1:]
    return out


def _fixed(x):
    out, carry = x.new_empty(x.shape), 0.0
    for start in range(0, x.shape[-1], 96):
        local = x[..., start : start + 96].double().cumsum(-1)
        out[..., start : start + 96] = local + carry
        carry = carry + local[..., -1:]
    return out


_library = torch.library.Library("h_shape_scan_third_chunk", "DEF")
for _name, _kernel in (("broken", _broken), ("fixed", _fixed)):
    _library.define(_name + "(Tensor x) -> Tensor")
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"h_shape_scan_third_chunk::{_name}", lambda x: x.new_empty(x.shape), lib=_library)
broken = torch.ops.h_shape_scan_third_chunk.broken.default
fixed = torch.ops.h_shape_scan_third_chunk.fixed.default


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x):
    if not (x.dim() >= 1 and _bounded(x)):
        raise ValueError("expected bounded float rows")
    return x.double().cumsum(-1).to(x.dtype)


def example():
    return (torch.randn(4, 128),)


def prove(op):
    args = (torch.ones(200),)
    torch.testing.assert_close(op(*args), reference(*args))
