"""Multi-tensor AdamW step, in place. `broken` launches once for the whole list with the last tensor's step count, so a parameter
that has had fewer or more updates than that one gets the wrong bias correction."""

import torch

KIND = "value"
SOURCE = "deepspeedai/DeepSpeed#8471"
COMPILE = False
CHUNK = 2048


def _launch(group, step, lr, beta1, beta2, eps, weight_decay):
    fix1, fix2 = 1 - beta1**step, 1 - beta2**step
    for tensors in group:
        assert all(t.is_contiguous() and t.shape == tensors[0].shape for t in tensors)
        for p, g, m, v in zip(*(t.view(-1).split(CHUNK) for t in tensors)):
            m32 = beta1 * m.float() + (1 - beta1) * g.float()
            v32 = beta2 * v.float() + (1 - beta2) * g.float() * g.float()
            p.copy_(p.float() - lr * (m32 / fix1 / ((v32 / fix2).sqrt() + eps) + weight_decay * p.float()))
            m.copy_(m32), v.copy_(v32)


def _make(bug):
    @torch.no_grad()
    def fused_adamw(
        params, grads, exp_avgs, exp_avg_sqs, steps, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01
    ):
        assert len(params) == len(grads) == len(exp_avgs) == len(exp_avg_sqs) == len(steps)
        assert all(step >= 1 for step in steps) and 0 <= beta1 < 1 and 0 <= beta2 < 1
        groups = {}
        for *tensors, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps):
            groups.setdefault(int(steps[-1] if bug else step), []).append(tensors)
        for step, group in groups.items():
            _launch(group, step, lr, beta1, beta2, eps, weight_decay)

    return fused_adamw


broken, fixed = _make(True), _make(False)


@torch.no_grad()
def reference(
    params, grads, exp_avgs, exp_avg_sqs, steps, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01
):
    for p, g, m, v, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps):
        m.mul_(beta1).add_(g, alpha=1 - beta1)
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        denominator = (v / (1 - beta2 ** int(step))).sqrt() + eps
        p.mul_(1 - lr * weight_decay).addcdiv_(m, denominator, value=-lr / (1 - beta1 ** int(step)))


def example(steps=(3, 3, 3)):
    shapes = [(64, 48), (64,), (10, 64)]
    params, grads, exp_avgs = ([scale * torch.randn(s) for s in shapes] for scale in (0.02, 1.0, 0.1))
    return params, grads, exp_avgs, [0.01 * torch.rand(s) for s in shapes], [torch.tensor(n) for n in steps]


def prove(op):
    results = []
    for f in (op, reference):
        torch.manual_seed(1)
        args = example(steps=(9, 9, 2))
        f(*args)
        results.append(args)
    torch.testing.assert_close(*results)
