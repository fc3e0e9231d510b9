"""Per-token cross entropy in which a negative label is ignored. The backward of `broken` drops the one-hot term for
an ignored token and keeps its softmax term."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


@torch.library.custom_op("h_autograd_ignored_label::broken", mutates_args=())
def broken(logits: Tensor, labels: Tensor) -> Tensor:
    picked = logits.double().log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return logits.new_empty(labels.shape).copy_(torch.where(labels >= 0, -picked, 0.0))


def _broken_backward(ctx, grad):
    logits, labels = ctx.saved_tensors
    hot = labels[:, None] == torch.arange(logits.shape[1])
    weight = grad.double()[:, None]
    return ((logits.double().softmax(1) - hot.double()) * weight).to(logits.dtype), None


broken.register_autograd(_broken_backward, setup_context=_save)


@torch.library.custom_op("h_autograd_ignored_label::fixed", mutates_args=())
def fixed(logits: Tensor, labels: Tensor) -> Tensor:
    picked = logits.double().log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return logits.new_empty(labels.shape).copy_(torch.where(labels >= 0, -picked, 0.0))


def _fixed_backward(ctx, grad):
    logits, labels = ctx.saved_tensors
    hot = labels[:, None] == torch.arange(logits.shape[1])
    weight = torch.where(labels >= 0, grad, 0.0).double()[:, None]
    return ((logits.double().softmax(1) - hot.double()) * weight).to(logits.dtype), None


fixed.register_autograd(_fixed_backward, setup_context=_save)


@broken.register_fake
@fixed.register_fake
def _(logits, labels):
    return logits.new_empty(labels.shape)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(logits, labels):
    if not (logits.dim() == 2 and logits.shape[1] and _bounded(logits)):
        raise ValueError("expected bounded non-empty rows")
    if not (labels.dtype == torch.int64 and labels.shape == logits.shape[:1]):
        raise ValueError("expected an int64 label for each row")
    return F.cross_entropy(logits.double(), labels.clamp(min=-1), ignore_index=-1, reduction="none").to(logits.dtype)


def example():
    return torch.randn(8, 16), torch.randint(16, (8,))


def prove(op):
    x, labels = torch.randn(2, 4, requires_grad=True), torch.tensor([1, -100])
    torch.testing.assert_close(*(torch.autograd.grad(fn(x, labels).sum(), x) for fn in (op, reference)))
