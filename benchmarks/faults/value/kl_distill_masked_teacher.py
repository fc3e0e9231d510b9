"""KL(teacher || student) * temperature^2 for each token. Teacher logits may be -inf. `broken` does not guard the
running maximum of its online softmax, so a row whose whole first tile is -inf gives NaN."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INF = float("inf")
LOG2E = 1.4426950408889634


def _stats(x, inv_t, guard):
    m, den = torch.full((len(x), 1), -INF), torch.zeros(len(x), 1)
    for j in range(0, x.shape[1], 128):
        z = x[:, j : j + 128].float()
        new = torch.maximum(m, z.amax(1, keepdim=True))
        base = new.masked_fill(new == -INF, 0) if guard else new
        den = den * ((m - base) * (inv_t * LOG2E)).exp2() + ((z - base) * (inv_t * LOG2E)).exp2().sum(1, keepdim=True)
        m = new
    return m, den.log()


def _kernel(student, teacher, temperature, bug):
    assert student.dtype in FLOATS and teacher.dtype in FLOATS, "unsupported dtype"
    assert student.dim() == 2 and student.shape == teacher.shape and student.shape[1] > 0, "bad shapes"
    assert 0.01 <= temperature <= 20, "temperature must be in [0.01, 20]"
    assert (student.float().abs() < 1e35).all(), "student logits must be finite, below 1e35"
    assert (teacher < INF).all() and (teacher > -INF).any(1).all(), (
        "teacher: no NaN or +inf, and a finite logit in each row"
    )
    inv_t, loss = 1 / temperature, torch.zeros(len(student))
    (ms, ls), (mt, lt) = _stats(student, inv_t, True), _stats(teacher, inv_t, not bug)
    for j in range(0, student.shape[1], 128):
        logq, logp = (
            (student[:, j : j + 128].float() - ms) * inv_t - ls,
            (teacher[:, j : j + 128].float() - mt) * inv_t - lt,
        )
        p = (logp * LOG2E).exp2()
        loss += torch.where(p == 0, 0, p * (logp - logq)).sum(1)
    return loss * temperature**2


@torch.library.custom_op("b3_kl_distill_masked_teacher::broken", mutates_args=())
def broken(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    return _kernel(student, teacher, temperature, bug=True)


@torch.library.custom_op("b3_kl_distill_masked_teacher::fixed", mutates_args=())
def fixed(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    return _kernel(student, teacher, temperature, bug=False)


@broken.register_fake
@fixed.register_fake
def _(student, teacher, temperature):
    return student.new_empty(student.shape[0], dtype=torch.float32)


def reference(student, teacher, temperature):
    logq, p = (student.double() / temperature).log_softmax(1), (teacher.double() / temperature).softmax(1)
    return ((torch.xlogy(p, p) - p * logq).sum(1) * temperature**2).float()


def example():
    teacher = (torch.randn(16, 512) * 2).bfloat16()
    teacher[:, 500:] = -INF  # the padding of the vocabulary
    return (torch.randn(16, 512) * 2).bfloat16(), teacher, 2.0


def prove(op):
    args = example()
    args[1][3, :200] = -INF
    torch.testing.assert_close(op(*args), reference(*args), atol=1e-3, rtol=1e-3)
