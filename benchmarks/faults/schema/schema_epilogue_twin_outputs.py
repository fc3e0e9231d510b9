"""Bias and optional ReLU, returning the result and the pre-activation. With the ReLU off, `broken` returns one
buffer as both outputs, which the schema says are distinct."""

import torch


def _broken(x, bias, relu):
    before = x.new_empty(x.shape).copy_(x if bias is None else x.double() + bias.double())
    return before.relu() if relu else before, before


def _fixed(x, bias, relu):
    before = x.new_empty(x.shape).copy_(x if bias is None else x.double() + bias.double())
    return before.relu() if relu else before.clone(), before


def _allocate(x, bias, relu):
    return x.new_empty(x.shape), x.new_empty(x.shape)


_library = torch.library.Library("h_schema_epilogue_twin_outputs", "DEF")
for _name, _kernel in (("broken", _broken), ("fixed", _fixed)):
    _library.define(_name + "(Tensor x, Tensor? bias, bool relu) -> (Tensor, Tensor)")
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"h_schema_epilogue_twin_outputs::{_name}", _allocate, lib=_library)
broken = torch.ops.h_schema_epilogue_twin_outputs.broken.default
fixed = torch.ops.h_schema_epilogue_twin_outputs.fixed.default


def reference(x, bias, relu):
    if not (x.dim() >= 1 and x.is_floating_point()):
        raise ValueError("expected float rows")
    if not (bias is None or (bias.shape == x.shape[-1:] and bias.is_floating_point())):
        raise ValueError("expected a float bias for each column")
    before = x.clone() if bias is None else (x.double() + bias.double()).to(x.dtype)
    return before.relu() if relu else before.clone(), before


def example():
    return torch.randn(8, 16), torch.randn(16), True


def prove(op):
    after, before = op(torch.ones(2, 3), None, False)
    after.zero_()
    torch.testing.assert_close(before, torch.ones(2, 3))
