"""An RMS normalisation module. `broken` keeps each row's statistic for the backward pass in one slot on the module,
so when two forward calls come before a backward, the first is differentiated with the second one's statistics."""

import torch
import torch.nn.functional as F

SOURCE = None
WIDTH = 12
EPS = 1e-5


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


def _check(x):
    _floats(x)
    _require(x.dim() == 2 and x.shape[1] == WIDTH, f"expected rows of {WIDTH}")


def _inverse_rms(x):
    return (x.double().square().mean(1, keepdim=True) + EPS).rsqrt()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, slot):
        ctx.save_for_backward(x, weight)
        ctx.slot = slot
        return (x.double() * slot[0] * weight.double()).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        unit, g = x.double() * ctx.slot[0], grad.double() * weight.double()
        d_x = (g - unit * (g * unit).mean(1, keepdim=True)) * ctx.slot[0]
        return d_x.to(x.dtype), (grad.double() * unit).sum(0).to(weight.dtype), None


class _Weighted(torch.nn.Module):
    def __init__(self, shared=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 1.5, WIDTH))
        self.slot = [None] if shared else None


class _Fused(_Weighted):
    def forward(self, x):
        _check(x)
        slot = [None] if self.slot is None else self.slot
        slot[0] = _inverse_rms(x.detach())
        return _Normalise.apply(x, self.weight, slot)


class _Plain(_Weighted):
    def forward(self, x):
        _check(x)
        _bounded(1e6, x)
        return F.rms_norm(x.double(), (WIDTH,), self.weight.double(), EPS).to(x.dtype)


broken, fixed, reference = _Fused(shared=True), _Fused(), _Plain()


def example():
    return (torch.randn(5, WIDTH),)


def _gradients(fn, *args):
    args = [a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    outs = fn(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    seeds = [torch.arange(out.numel()).cos().view(out.shape).to(out.dtype) for out in outs]
    return torch.autograd.grad(outs, [a for a in args if getattr(a, "requires_grad", False)], seeds)


def prove(op):
    args = torch.randn(2, WIDTH), 5 * torch.randn(2, WIDTH)
    torch.testing.assert_close(*[_gradients(lambda a, b, fn=fn: (fn(a), fn(b)), *args) for fn in (op, reference)])
