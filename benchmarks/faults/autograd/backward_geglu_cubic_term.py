"""GeGLU with the tanh approximation. The backward of `broken` lacks the factor 3 in the derivative of the cubic term.
The gate's gradient is 1-2% off on the example, and most wrong for gate values with a magnitude of 1 to 2.5."""

import torch
import torch.nn.functional as F

C, A = 0.7978845608028654, 0.044715


def _make(bug):
    class GeGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, value):
            assert gate.shape == value.shape and gate.dtype == value.dtype
            assert gate.dtype in (torch.float16, torch.bfloat16, torch.float32)
            ctx.save_for_backward(gate, value)
            a = gate.float()
            return (0.5 * a * (1 + (C * (a + A * a**3)).tanh()) * value.float()).to(gate.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, up):
            gate, value = ctx.saved_tensors
            a, up = gate.float(), up.float()
            t = (C * (a + A * a**3)).tanh()
            slope = 0.5 * (1 + t) + 0.5 * a * (1 - t * t) * C * (1 + (1 if bug else 3) * A * a * a)
            return (up * value.float() * slope).to(gate.dtype), (up * (0.5 * a * (1 + t))).to(gate.dtype)

    def geglu(gate, value):
        return GeGLU.apply(gate, value)

    return geglu


broken, fixed = _make(True), _make(False)


def reference(gate, value):
    return (F.gelu(gate.float(), approximate="tanh") * value.float()).to(gate.dtype)


def example():
    return tuple((torch.randn(2, 16, 704) * 0.45).bfloat16().requires_grad_() for _ in range(2))


def prove(op):
    args = torch.linspace(-2.5, -1, 64).bfloat16().requires_grad_(), torch.ones(64).bfloat16().requires_grad_()
    got, want = (torch.autograd.grad(f(*args).sum(), args) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-2)
