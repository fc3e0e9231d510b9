"""KL divergence of each row, with the gradient worked out in the forward pass. The backward of `broken` scales that
stored gradient in place, unseen by autograd, so a second backward through a retained graph is scaled twice."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = "linkedin/Liger-Kernel#254"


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


@torch.library.custom_op("exotic_autograd_stored_gradient_rescaled::scale_rows", mutates_args=())
def _scale_rows_in_place(stored: Tensor, factor: Tensor) -> Tensor:
    stored.detach().numpy()[...] *= factor.detach().double().numpy()[:, None]
    return stored.clone()


_scale_rows_in_place.register_fake(lambda stored, factor: torch.empty_like(stored))


def _check(student, teacher):
    _floats(student, teacher)
    _require(student.dim() == 2 and student.shape == teacher.shape and student.shape[1] > 0, "expected equal matrices")


def _make(faulty):
    class Divergence(torch.autograd.Function):
        @staticmethod
        def forward(ctx, student, teacher):
            log_q, log_p = student.double().log_softmax(1), teacher.double().log_softmax(1)
            ctx.save_for_backward(log_q.exp() - log_p.exp())
            return (log_p.exp() * (log_p - log_q)).sum(1).to(student.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            (stored,) = ctx.saved_tensors
            scaled = _scale_rows_in_place(stored, grad) if faulty else stored * grad.double()[:, None]
            return scaled.to(grad.dtype), None

    def divergence(student, teacher):
        _check(student, teacher)
        return Divergence.apply(student, teacher.detach())

    return divergence


broken, fixed = _make(True), _make(False)


def reference(student, teacher):
    _check(student, teacher)
    _bounded(1e4, student, teacher)
    log_q, log_p = student.double().log_softmax(1), teacher.detach().double().log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1).to(student.dtype)


def example():
    return torch.randn(6, 20), torch.randn(6, 20)


def prove(op):
    student, teacher = example()

    def second_gradient(fn):
        leaf = student.clone().requires_grad_()
        loss = fn(leaf, teacher).mean()
        torch.autograd.grad(loss, leaf, retain_graph=True)
        return torch.autograd.grad(loss, leaf)

    torch.testing.assert_close(second_gradient(op), second_gradient(reference))
