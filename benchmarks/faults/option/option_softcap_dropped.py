"""Tiled attention forward with an optional logit soft cap. `broken` accepts `softcap` but never hands it to the main loop."""

import torch

KIND = "value"
SOURCE = "sgl-project/sgl-kernel-xpu#491"
COMPILE = False


def _mainloop(q, k, v, softcap=0.0):
    top, total, acc = torch.full((*q.shape[:3], 1), -torch.inf), torch.zeros(*q.shape[:3], 1), torch.zeros(q.shape)
    for lo in range(0, k.shape[2], 64):
        s = q.float() @ k[:, :, lo : lo + 64].float().mT * q.shape[3] ** -0.5
        if softcap > 0:
            s = softcap * torch.tanh(s / softcap)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        safe = new.masked_fill(new == -torch.inf, 0)
        p, shrink = (s - safe).exp(), (top - safe).exp()
        top, total = new, total * shrink + p.sum(-1, keepdim=True)
        acc = acc * shrink + p.to(v.dtype).float() @ v[:, :, lo : lo + 64].float()
    return (acc / total).to(q.dtype)


def _make(bug):
    @torch.no_grad()
    def flash_attn_fwd(q, k, v, softcap=0.0):
        assert q.dim() == 4 and k.shape == v.shape and q.shape[:2] == k.shape[:2] and q.shape[3] == k.shape[3]
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
        assert softcap >= 0 and k.shape[2] > 0
        return _mainloop(q, k, v) if bug else _mainloop(q, k, v, softcap)

    return flash_attn_fwd


broken, fixed = _make(True), _make(False)


def reference(q, k, v, softcap=0.0):
    s = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if softcap > 0:
        s = softcap * torch.tanh(s / softcap)
    return (s.softmax(-1) @ v.float()).to(q.dtype)


def example():
    return tuple(torch.randn(2, 4, 128, 64).bfloat16() for _ in range(3))


def prove(op):
    q, k, v = example()
    torch.testing.assert_close(op(4 * q, k, v, softcap=5.0), reference(4 * q, k, v, softcap=5.0), atol=2e-2, rtol=2e-2)
