"""Correct operators with independently written references: name -> (op, args_factory, reference)."""

import math

import torch
import torch.nn.functional as F
from torch import nn

aten = torch.ops.aten
HALF, BF16 = torch.float16, torch.bfloat16


def _randn(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)


def _softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def _standardise(x, dims, eps=1e-5):
    centred = x - x.mean(dims, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(dims, keepdim=True) + eps)


def _rms_norm(x, w):
    y = x.float()
    return (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * w.float()).to(x.dtype)


def _attention(q, k, v):
    return (_softmax(q.float() @ k.float().mT / math.sqrt(q.shape[-1])) @ v.float()).to(q.dtype)


def _causal_attention(q, k, v):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def _cross_entropy(x, target):
    keep = target != -100
    picked = x.gather(1, torch.where(keep, target, 0)[:, None])[:, 0]
    return (x.logsumexp(1) - picked)[keep].mean()


def _index_add(x, index, source):
    out = x.clone()
    for i, row in enumerate(index.tolist()):
        out[row] += source[i]
    return out


def _scatter_add(x, index, source):
    rows = torch.arange(index.shape[0])[:, None].expand_as(index)
    return x.index_put((rows, index), source[: index.shape[0], : index.shape[1]], accumulate=True)


def _gelu_tanh(x):
    y = x.float()
    return (0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))).to(x.dtype)


def _huber(x, y):
    d = (x - y).abs()
    return torch.where(d < 1, 0.5 * d * d, d - 0.5).mean()


def _cosine(a, b):
    return (a * b).sum(-1) / (a.norm(dim=-1).clamp(min=1e-8) * b.norm(dim=-1).clamp(min=1e-8))


def _pixel_shuffle(x):
    *batch, c, h, w = x.shape
    return x.reshape(-1, c // 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(*batch, c // 4, 2 * h, 2 * w)


def _linear_module():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layer = nn.Linear(16, 8)
    return layer, _randn((4, 16)), lambda x: x @ layer.weight.t() + layer.bias


CASES = {
    "sum_bf16": (lambda x: x.sum(-1), _randn((8, 64), dtype=BF16), lambda x: x.float().cumsum(-1)[..., -1].to(x.dtype)),
    "mean_fp16": (lambda x: x.mean(0), _randn((16, 32), dtype=HALF), lambda x: (x.float().sum(0) / len(x)).to(x.dtype)),
    "var": (
        lambda x: x.var(-1),
        _randn((8, 32)),
        lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1) / max(x.shape[-1] - 1, 0),
    ),
    "std_population": (
        lambda x: x.std(-1, correction=0),
        _randn((8, 32)),
        lambda x: (x.double() - x.double().mean(-1, keepdim=True)).square().mean(-1).sqrt().to(x.dtype),
    ),
    "logsumexp": (
        lambda x: torch.logsumexp(x, -1),
        _randn((8, 32)),
        lambda x: x.amax(-1) + (x - x.amax(-1, keepdim=True)).exp().sum(-1).log(),
    ),
    "amax_aten": (aten.amax.default, lambda: (torch.randn(8, 16), [1]), lambda x, dims: -(-x).amin(dims)),
    "vector_norm_fp16": (
        lambda x: torch.linalg.vector_norm(x, dim=-1),
        _randn((8, 32), dtype=HALF),
        lambda x: x.float().square().sum(-1).sqrt().to(x.dtype),
    ),
    "cumsum": (lambda x: x.cumsum(-1), _randn((4, 32)), lambda x: x.double().cumsum(-1).to(x.dtype)),
    "prod": (lambda x: x.prod(-1), _randn((8, 6)), lambda x: x.double().cumprod(-1)[..., -1].to(x.dtype)),
    "count_nonzero": (
        lambda x: torch.count_nonzero(x, -1),
        lambda: (torch.randint(3, (8, 16)),),
        lambda x: (x != 0).sum(-1),
    ),
    "mm_aten": (aten.mm.default, _randn((8, 16), (16, 12)), lambda a, b: (a[:, :, None] * b[None]).sum(1)),
    "matmul_bf16": (
        torch.matmul,
        _randn((2, 8, 32), (32, 16), dtype=BF16),
        lambda a, b: (a.float() @ b.float()).to(a.dtype),
    ),
    "bmm_fp16": (
        torch.bmm,
        _randn((2, 8, 16), (2, 16, 4), dtype=HALF),
        lambda a, b: torch.einsum("bik,bkj->bij", a.double(), b.double()).to(a.dtype),
    ),
    "addmm": (torch.addmm, _randn((12,), (8, 16), (16, 12)), lambda c, a, b: c + a @ b),
    "linear_bf16": (
        F.linear,
        _randn((4, 32), (16, 32), (16,), dtype=BF16),
        lambda x, w, b: (x.float() @ w.float().t() + b.float()).to(x.dtype),
    ),
    "mv": (torch.mv, _randn((8, 16), (16,)), lambda a, v: (a * v).sum(1)),
    "outer_fp16": (torch.outer, _randn((8,), (16,), dtype=HALF), lambda a, b: a[:, None] * b[None]),
    "linear_module": _linear_module(),
    "layer_norm_fp16": (
        lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
        _randn((8, 32), (32,), (32,), dtype=HALF),
        lambda x, w, b: (_standardise(x.float(), -1) * w.float() + b.float()).to(x.dtype),
    ),
    "rms_norm_bf16": (lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6), _randn((8, 32), (32,), dtype=BF16), _rms_norm),
    "group_norm": (
        lambda x: F.group_norm(x, 2),
        _randn((2, 4, 6, 6)),
        lambda x: _standardise(x.reshape(len(x), 2, -1), -1).reshape(x.shape),
    ),
    "instance_norm_module": (
        nn.InstanceNorm2d(4),
        _randn((2, 4, 6, 6)),
        lambda x: _standardise(x.double(), (-2, -1)).to(x.dtype),
    ),
    "normalize": (
        lambda x: F.normalize(x, dim=-1),
        _randn((8, 16)),
        lambda x: x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-12),
    ),
    "cosine_similarity": (lambda a, b: F.cosine_similarity(a, b, -1), _randn((8, 16), (8, 16)), _cosine),
    "softmax_module_bf16": (nn.Softmax(-1), _randn((8, 32), dtype=BF16), lambda x: _softmax(x.float()).to(x.dtype)),
    "log_softmax": (lambda x: F.log_softmax(x, -1), _randn((8, 32)), lambda x: x - x.logsumexp(-1, keepdim=True)),
    "attention_fp16": (
        F.scaled_dot_product_attention,
        _randn((2, 2, 8, 16), (2, 2, 12, 16), (2, 2, 12, 16), dtype=HALF),
        _attention,
    ),
    "causal_attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        _randn(*[(2, 2, 8, 16)] * 3),
        _causal_attention,
    ),
    "embedding_bf16": (
        F.embedding,
        lambda: (torch.randint(16, (2, 6)), torch.randn(16, 8).to(BF16)),
        lambda i, w: w[i],
    ),
    "index_select_aten": (
        aten.index_select.default,
        lambda: (torch.randn(8, 6), 0, torch.randint(8, (5,))),
        lambda x, dim, i: x.movedim(dim, 0)[i].movedim(0, dim),
    ),
    "gather_fp16": (
        lambda x, i: x.gather(1, i),
        lambda: (torch.randn(4, 16).half(), torch.randint(16, (4, 5))),
        lambda x, i: x[torch.arange(len(i))[:, None], i],
    ),
    "index_add": (
        lambda x, i, s: x.index_add(0, i, s),
        lambda: (torch.randn(6, 8), torch.randint(6, (10,)), torch.randn(10, 8)),
        _index_add,
    ),
    "scatter_add": (
        lambda x, i, s: x.scatter_add(1, i, s),
        lambda: (torch.randn(4, 8), torch.randint(8, (4, 6)), torch.randn(4, 6)),
        _scatter_add,
    ),
    "topk_values": (
        lambda x, k: x.topk(k).values,
        lambda: (torch.randn(8, 16), 3),
        lambda x, k: x.sort(descending=True).values[..., :k],
    ),
    "masked_fill": (
        torch.masked_fill,
        lambda: (torch.randn(8, 16), torch.rand(8, 16) < 0.5, -1.0),
        lambda x, m, v: torch.where(m, v, x),
    ),
    "cross_entropy": (F.cross_entropy, lambda: (torch.randn(8, 16), torch.randint(16, (8,))), _cross_entropy),
    "mse_module": (nn.MSELoss(), _randn((8, 16), (8, 16)), lambda a, b: ((a - b) ** 2).mean()),
    "huber": (F.huber_loss, _randn((8, 16), (8, 16)), _huber),
    "bce_with_logits": (
        F.binary_cross_entropy_with_logits,
        lambda: (torch.randn(8, 16), torch.rand(8, 16)),
        lambda x, t: -(t * F.logsigmoid(x) + (1 - t) * F.logsigmoid(-x)).mean(),
    ),
    "conv1d": (
        F.conv1d,
        _randn((2, 4, 16), (6, 4, 3)),
        lambda x, w: torch.einsum("...clk,ock->...ol", x.unfold(-1, w.shape[-1], 1), w),
    ),
    "avg_pool_bf16": (
        lambda x: F.avg_pool2d(x, 2),
        _randn((2, 3, 8, 8), dtype=BF16),
        lambda x: x.float().unfold(-2, 2, 2).unfold(-2, 2, 2).mean((-2, -1)).to(x.dtype),
    ),
    "max_pool_module": (nn.MaxPool1d(2), _randn((2, 4, 16)), lambda x: x.unfold(-1, 2, 2).max(-1).values),
    "gelu_tanh_module_fp16": (nn.GELU("tanh"), _randn((8, 32), dtype=HALF), _gelu_tanh),
    "gelu": (F.gelu, _randn((8, 32)), lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
    "silu_aten_bf16": (aten.silu.default, _randn((8, 32), dtype=BF16), lambda x: x * torch.sigmoid(x)),
    "glu_fp16": (F.glu, _randn((8, 32), dtype=HALF), lambda x: x.chunk(2, -1)[0] * x.chunk(2, -1)[1].sigmoid()),
    "softplus": (F.softplus, _randn((8, 32)), lambda x: torch.logaddexp(x, torch.zeros_like(x))),
    "lerp": (torch.lerp, lambda: (torch.randn(8, 16), torch.randn(8, 16), 0.3), lambda a, b, t: a + t * (b - a)),
    "addcmul_bf16": (
        torch.addcmul,
        _randn(*[(8, 16)] * 3, dtype=BF16),
        lambda a, b, c: (a.float() + b.float() * c.float()).to(a.dtype),
    ),
    "pixel_shuffle_module": (nn.PixelShuffle(2), _randn((2, 8, 4, 4)), _pixel_shuffle),
}
