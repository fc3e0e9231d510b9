"""Small subclasses that are right, unless `Scaled.fault` names a mistake to make."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
KEPT = []


class Scaled(torch.Tensor):
    """A matrix as a payload and a scale for each row, with a flag for a transpose. An int8 payload is lossy."""

    def __new__(cls, payload, scale, flipped, fault, shape=None):
        shape = shape or (payload.shape[::-1] if flipped else payload.shape)
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=scale.dtype, device=payload.device)

    def __init__(self, payload, scale, flipped, fault, shape=None):
        self.payload, self.scale, self.flipped, self.fault = payload, scale, flipped, fault

    def but(self, **changes):
        fields = {"payload": self.payload, "scale": self.scale, "flipped": self.flipped, "fault": self.fault}
        return Scaled(**fields | changes)

    def dequantize(self):
        values = self.payload.to(self.scale.dtype) * self.scale
        return values.t() if self.flipped else values

    def __repr__(self):
        return f"Scaled({tuple(self.shape)})"

    def __tensor_flatten__(self):
        return ["payload", "scale"], (self.flipped and self.fault != "flatten drops the flag", self.fault)

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        if context[1] == "unflatten reads values":
            assert inner["scale"].min().item() > 0
        return Scaled(inner["payload"], inner["scale"], *context, outer_size)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return (linear if func is F.linear else func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in HANDLERS:
            return HANDLERS[func](*args, **kwargs or {})
        if func in (aten.mm.default, aten.addmm.default, aten.matmul.default):
            fault = next(arg.fault for arg in args if isinstance(arg, Scaled))
            kwargs = {} if fault == "addmm ignores alpha" else kwargs or {}
            return func(*tree_map_only(Scaled, Scaled.dequantize, args), **kwargs)
        raise NotImplementedError(f"Scaled has no {func}")


def linear(x, w, b=None):
    if w.fault == "linear ignores strides":
        x = x.as_strided(x.shape, torch.empty(x.shape).stride()) if 0 not in x.stride() else x
    if w.fault == "linear drops the bias in inference mode" and torch.is_inference_mode_enabled():
        b = None
    if w.fault == "linear views its input" and x.numel():
        x.view(-1, x.shape[-1])
    if w.fault == "linear leaks":
        KEPT.append(x.detach().clone())
    if w.fault == "linear breaks the graph" and not x.isfinite().all():
        raise ValueError("x is not finite")
    if w.payload.dtype == torch.int8 and x.numel():  # as dynamic quantization does
        step = x.detach().abs().amax(-1, keepdim=True).clamp(min=1e-3) / 127.5
        x = (x / step).round().clamp(-127, 127) * step
    return F.linear(x, w.dequantize(), b)


def transposed(w):
    if w.fault == "t keeps the shape":
        return w.but(flipped=not w.flipped, shape=w.shape)
    if w.fault == "t skips a square" and w.shape[0] == w.shape[1]:
        return w.but()
    return w.but(flipped=True if w.fault == "t never flips back" else not w.flipped)


def sliced(w, dim=0, start=None, end=None, step=1):
    dim = dim if w.fault == "slice forgets the flag" and w.shape[0] == w.shape[1] else (dim + w.flipped) % 2
    rows = (0, None if end is None else end - (start or 0)) if w.fault == "slice misplaces scales" else (start, end)
    payload = aten.slice(w.payload, dim, start, end, step)
    return w.but(payload=payload, scale=w.scale if dim else aten.slice(w.scale, 0, *rows, step)[: len(payload)])


def cloned(w, **_):
    payload = w.payload if w.fault == "clone shares memory" else w.payload.clone()
    scale = w.scale if w.fault in ("clone shares memory", "clone shares scales") else w.scale.clone()
    return w.but(payload=payload, scale=scale, flipped=w.flipped and w.fault != "clone drops the flag")


def converted(w, dtype=None, device=None, **_):
    dtype = None if w.fault == "to ignores the dtype" else dtype
    return w.but(payload=w.payload.to(device, copy=True), scale=w.scale.to(device, dtype, copy=True))


def copied(w, source, non_blocking=False):
    if not isinstance(w, Scaled) or not isinstance(source, Scaled) or w.flipped != source.flipped:
        raise NotImplementedError("copy_ takes two Scaled tensors of one orientation")
    w.payload.copy_(source.payload)
    if w.fault != "copy_ forgets the scales":
        w.scale.copy_(source.scale)
    return w


HANDLERS = {
    aten.t.default: transposed,
    aten.slice.Tensor: sliced,
    aten.detach.default: lambda w: w.but(),
    aten.clone.default: cloned,
    aten._to_copy.default: converted,
    aten.copy_.default: copied,
}
torch.serialization.add_safe_globals([Scaled])


def exact(dense, fault=None):
    if fault == "make ignores strides":
        dense = dense.as_strided(dense.shape, (dense.shape[1], 1))
    scale = 2 ** dense.abs().amax(1, keepdim=True).clamp(min=1e-3).log2().round()
    return Scaled((dense / scale).contiguous(), scale, False, fault)


def quantized(dense, fault=None, levels=127):
    dense = exact(dense, fault).dequantize()
    scale = dense.abs().amax(1, keepdim=True).clamp(min=1e-3) / levels
    return Scaled((dense / scale).round().clamp(-127, 127).to(torch.int8).contiguous(), scale, False, fault)


class Passing(torch.Tensor):
    """It passes every op on to the tensor inside, in the way that torch recommends."""

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device, **layout)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        output = func(*tree_map_only(cls, lambda w: w.inner, args), **kwargs or {})
        return return_and_correct_aliasing(func, args, kwargs or {}, tree_map_only(torch.Tensor, cls, output))


class Opaque(torch.Tensor):
    """It supports nothing, and is not registered for safe loading."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner.clone()
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(f"Opaque has no {func}")
