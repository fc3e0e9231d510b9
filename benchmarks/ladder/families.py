"""Kernels that round as real ones do, each with the formula that its author would write. `by` scales the result."""

import math

import torch
import torch.nn.functional as F


def tiles(length, width):
    return [slice(start, start + width) for start in range(0, length, width)]


def softmax(x, by=1.0):
    wide = x.float()
    weights = torch.exp2((wide - wide.amax(-1, keepdim=True)) * math.log2(math.e))
    return (weights * (by / weights.sum(-1, keepdim=True))).to(x.dtype)


def rms_norm(x, w, by=1.0, eps=1e-6, round_early=False):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * by
    return normed.to(x.dtype) * w if round_early else (normed * w.float()).to(x.dtype)


def layer_norm(x, w, b, by=1.0, correction=0):
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / max(x.shape[-1] - correction * (x.shape[-1] > 63), 1)
    return (centred * torch.rsqrt(variance + 1e-5) * by * w.float() + b.float()).to(x.dtype)


def swiglu(gate, up, by=1.0, round_early=False):
    active = F.silu(gate.float()) * by
    return active.to(gate.dtype) * up if round_early else (active * up.float()).to(gate.dtype)


def matmul(a, b, by=1.0, width=32, round_parts=False):
    total = a.float()[..., :0] @ b.float()[:0]
    for part in tiles(a.shape[-1], -(-a.shape[-1] // 2) or 1 if round_parts else width):
        product = a[..., part].float() @ b[part].float()
        total = total + (product.to(a.dtype).float() if round_parts else product)
    return (total * by).to(a.dtype)


def attention(q, k, v, by=1.0, width=16, round_weights=True, sharpen=1.0):
    """Online softmax over tiles of keys; the weights are rounded before the second product, as on tensor cores."""
    scale = sharpen * math.log2(math.e) / math.sqrt(max(q.shape[-1], 1))
    peak = torch.full((*q.shape[:-1], 1), -math.inf)
    mass, total = torch.zeros_like(peak), torch.zeros(*q.shape[:-1], v.shape[-1])
    for part in tiles(k.shape[-2], width):
        scores = q.float() @ k[..., part, :].float().mT * scale
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True).detach())
        base = higher.masked_fill(higher == -math.inf, 0)
        weights, decay = torch.exp2(scores - base), torch.exp2(peak - base)
        mass = mass * decay + weights.sum(-1, keepdim=True)
        rounded = weights.to(q.dtype).float() if round_weights else weights
        total, peak = total * decay + rounded @ v[..., part, :].float(), higher
    return (total * by / mass if k.shape[-2] else total).to(q.dtype)


def linear_attention(q, k, v, by=1.0, width=16):
    """Chunked; the running state and each chunk's scores are rounded before they enter a product."""
    state, chunks = k[..., :0, :].float().mT @ v[..., :0, :].float(), [v[..., :0, :].float()]
    for part in tiles(q.shape[-2], width):
        qc, kc, vc = (t[..., part, :].float() for t in (q, k, v))
        chunks.append(qc @ state.to(q.dtype).float() + (qc @ kc.mT).tril().to(q.dtype).float() @ vc)
        state = state + kc.mT @ vc
    return (torch.cat(chunks, -2) * by).to(q.dtype)


def convolution(x, w, by=1.0, round_parts=False, skew=1.0):
    """One product for each tap. `skew` weighs the last tap wrongly."""
    taps, total = w.shape[-1], 0
    length = x.shape[-1] - taps + 1
    parts = [w[..., tap].float() @ x[..., tap : tap + length].float() for tap in range(taps)]
    for tap, part in enumerate(parts):
        part = part * skew if tap == taps - 1 else part
        total = total + (part.to(x.dtype).float() if round_parts and tap == 0 else part)
    return (total * by).to(x.dtype)


def scan(x, by=1.0, width=32, round_carry=False, leak=1.0):
    """A running sum in chunks, each starting from the last one's total."""
    carry, chunks = 0, []
    for part in tiles(x.shape[-1], -(-x.shape[-1] // 2) if round_carry else width):
        chunks.append(x[..., part].float().cumsum(-1) + carry)
        carry = chunks[-1][..., -1:] * leak
        carry = carry.to(x.dtype).float() if round_carry else carry
    return (torch.cat(chunks, -1) * by).to(x.dtype)


def distillation_loss(student, teacher, by=1.0, round_early=False, temperature=1.0):
    targets = (teacher.float() / temperature).softmax(-1)
    targets = targets.to(teacher.dtype).float() if round_early else targets
    return ((targets * (student.float().logsumexp(-1, keepdim=True) - student.float())).sum(-1) * by).to(student.dtype)


def adam_step(gradient, mean, root, by=1.0, round_early=False, beta=0.9):
    """The update, from the running mean and the root of the running square."""
    mean = torch.lerp(gradient.float(), mean.float(), beta)
    mean = mean.to(gradient.dtype).float() if round_early else mean
    square = torch.lerp(gradient.float().square(), root.float().square(), 0.99)
    return (mean * torch.rsqrt(square + 1e-3) * (-0.1 * by)).to(gradient.dtype)


def adam_formula(gradient, mean, root):
    return -0.1 * (0.9 * mean + 0.1 * gradient) / (0.99 * root**2 + 0.01 * gradient**2 + 1e-3).sqrt()


# name: kernel, reference, shapes of the example, options that are right too, options that are wrong
FAMILIES = {
    "softmax": (softmax, lambda x: x.softmax(-1), [(16, 256)], [], []),
    "rms_norm": (
        rms_norm,
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w,
        [(16, 256), (256,)],
        [{"round_early": True}],
        [{"eps": 1e-5}],
    ),
    "layer_norm": (
        layer_norm,
        lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
        [(16, 64), (64,), (64,)],
        [],
        [{"correction": 1}],
    ),
    "swiglu": (swiglu, lambda gate, up: F.silu(gate) * up, [(16, 256), (16, 256)], [{"round_early": True}], []),
    "matmul": (matmul, lambda a, b: a @ b, [(32, 256), (256, 48)], [{"round_parts": True}], []),
    "attention": (
        attention,
        lambda q, k, v: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v,
        [(2, 48, 32)] * 3,
        [{"round_weights": False, "width": 64}],
        [{"sharpen": 1.03}],
    ),
    "linear_attention": (
        linear_attention,
        lambda q, k, v: (q @ k.mT).tril() @ v,
        [(2, 48, 32)] * 3,
        [{"width": 64}],
        [],
    ),
}
# The rule was made before these were written.
LATER_FAMILIES = {
    "convolution": (convolution, F.conv1d, [(4, 16, 64), (24, 16, 3)], [{"round_parts": True}], [{"skew": 1.03}]),
    "scan": (scan, lambda x: x.cumsum(-1), [(16, 256)], [{"round_carry": True}], [{"leak": 0.98}]),
    "loss": (
        distillation_loss,
        lambda student, teacher: -(teacher.softmax(-1) * student.log_softmax(-1)).sum(-1),
        [(64, 128)] * 2,
        [{"round_early": True}],
        [{"temperature": 1.05}],
    ),
    "optimiser_step": (adam_step, adam_formula, [(16, 256)] * 3, [{"round_early": True}], [{"beta": 0.91}]),
}
