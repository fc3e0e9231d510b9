"""relu(x * factor) through a wrapper that keeps scalar factors aside until the end. `broken` applies relu to the
payload and keeps the factor, which is right only while the factor is not negative."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, factor):
    _floats(x)
    _require(abs(factor) <= 100, "factor out of range")


def _make(name, faulty):
    class Scaled(Tensor):
        def __new__(cls, payload, factor):
            self = Tensor._make_wrapper_subclass(cls, payload.shape, dtype=payload.dtype, device=payload.device)
            self.payload, self.factor = payload, factor
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            this = args[0]
            if func in (torch.ops.aten.mul.Tensor, torch.ops.aten.mul.Scalar) and not torch.is_tensor(args[1]):
                return cls(this.payload, this.factor * args[1])
            if func is torch.ops.aten.relu.default:
                if this.factor < 0 and not faulty:
                    return cls(func(-this.payload), -this.factor)
                return cls(func(this.payload), this.factor)
            raise NotImplementedError(func)

    @torch.library.custom_op(f"exotic_subclass_relu_past_negative_scale::{name}", mutates_args=())
    def scaled_relu(x: Tensor, factor: float) -> Tensor:
        _check(x, factor)
        result = torch.relu(Scaled(x, 1.0) * factor)
        return (result.payload.double() * result.factor).to(x.dtype).contiguous()

    scaled_relu.register_fake(lambda x, factor: x.new_empty(x.shape))
    return scaled_relu


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, factor):
    _check(x, factor)
    _require(x.isfinite().all(), "values must be finite")
    return (x.double() * factor).relu().to(x.dtype)


def example():
    return torch.randn(5, 9), 0.5


def prove(op):
    x = torch.tensor([-2.0, 3.0])
    torch.testing.assert_close(op(x, -0.5), reference(x, -0.5))
