"""One SGD step over a list of parameters. With a non-zero weight decay, `broken` folds the decay into the gradients
in place, although only the parameters are declared mutable."""

import torch
from torch import Tensor


@torch.library.custom_op("h_schema_sgd_decay_into_grads::broken", mutates_args=("params",))
def broken(params: list[Tensor], grads: list[Tensor], lr: float, decay: float) -> None:
    for param, grad in zip(params, grads):
        if decay:
            grad = grad.add_(param, alpha=decay)
        param.copy_(param.double() - lr * grad.double())


@torch.library.custom_op("h_schema_sgd_decay_into_grads::fixed", mutates_args=("params",))
def fixed(params: list[Tensor], grads: list[Tensor], lr: float, decay: float) -> None:
    for param, grad in zip(params, grads):
        if decay:
            grad = grad.double() + decay * param.double()
        param.copy_(param.double() - lr * grad.double())


@broken.register_fake
@fixed.register_fake
def _(params, grads, lr, decay):
    return None


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(params, grads, lr, decay):
    if not (len(params) == len(grads) > 0 and all(p.shape == g.shape for p, g in zip(params, grads))):
        raise ValueError("expected matching lists")
    if not (_bounded(*params, *grads) and abs(lr) <= 100 and abs(decay) <= 100):
        raise ValueError("expected bounded floats")
    for p, g in zip(params, grads):
        p.copy_(p.double() - lr * (g.double() + decay * p.double()))


def example():
    return [torch.randn(4, 8), torch.randn(8)], [torch.randn(4, 8), torch.randn(8)], 0.1, 0.0


def prove(op):
    grad = torch.ones(3)
    op([torch.ones(3)], [grad], 0.1, 0.5)
    torch.testing.assert_close(grad, torch.ones(3))
