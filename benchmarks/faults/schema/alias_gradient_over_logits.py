"""Mean cross entropy that computes its gradient in the forward pass. `broken` stores it over the logits without
bumping their version, so an earlier op that saved them computes wrong gradients with no error."""

import torch
import torch.nn.functional as F

SOURCE = "linkedin/Liger-Kernel#1251"


def _make(bug):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            assert logits.dim() == 2 and target.shape == logits.shape[:1]
            z, live = logits.float(), target != -100
            z, t = z - z.amax(1, keepdim=True), target.masked_fill(~live, 0)[:, None]
            total = z.exp().sum(1, keepdim=True)
            loss = torch.where(live, (total.log() - z.gather(1, t))[:, 0], 0).sum() / live.sum()
            if logits.requires_grad:
                grad = (z.exp() / total).scatter_add(1, t, -torch.ones(t.shape)) / live.sum()
                store = logits.data if bug and logits.is_contiguous() else logits.new_empty(logits.shape)
                ctx.save_for_backward(store.copy_(torch.where(live[:, None], grad, 0)))
            return loss

        @staticmethod
        def backward(ctx, up):
            (grad,) = ctx.saved_tensors
            return (grad.float() * up).to(grad.dtype), None

    def cross_entropy(logits, target):
        return Loss.apply(logits, target)

    return cross_entropy


broken, fixed = _make(True), _make(False)


def reference(logits, target):
    return F.cross_entropy(logits.float(), target)


def example():
    return torch.randn(32, 1024).bfloat16().requires_grad_(), torch.randint(1024, (32,))


def prove(op):
    x, target = example()
    got, want = (torch.autograd.grad(f(x.tanh(), target), x) for f in (op, reference))
    torch.testing.assert_close(got, want, atol=1e-3, rtol=2e-2)
