"""Correct torch functions, each with an example and a reference that shares no code with it."""

import math

import torch
import torch.nn.functional as F

HALF, BRAIN = torch.float16, torch.bfloat16


def normal(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)


def wide(formula):
    """The formula in float64, rounded once to the first argument's dtype."""

    def reference(*args):
        return formula(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args)).to(
            args[0].dtype
        )

    return reference


def softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def standardised(x, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()


def product(a, b):
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def attention(q, k, v):
    return softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v


def convolution(x, w):
    return torch.einsum("bclk,ock->bol", x.unfold(-1, w.shape[-1], 1), w)


def rows_added(x, index, source):
    out = x.clone()
    for row in index.unique().tolist():
        out[row] += source[index == row].sum(0)
    return out


def with_index(shape, high, index_shape, dtype=torch.float32):
    return lambda: (torch.randn(shape).to(dtype), torch.randint(high, index_shape))


# name: (op, example, reference)
CASES = {
    "sum": (lambda x: x.sum(-1), normal((8, 32)), wide(lambda x: x.cumsum(-1)[..., -1])),
    "sum_half": (lambda x: x.sum(0), normal((16, 8), dtype=HALF), wide(lambda x: torch.einsum("i...->...", x))),
    "sum_dim": (torch.sum, lambda: (torch.randn(4, 8, 16), 1), wide(lambda x, d: x.movedim(d, -1).sum(-1))),
    "mean_brain": (lambda x: x.mean(-1), normal((8, 64), dtype=BRAIN), wide(lambda x: x.sum(-1) / x.shape[-1])),
    "amax": (lambda x: x.amax(-1), normal((8, 32)), lambda x: x.sort(-1).values[..., -1]),
    "argmax": (
        lambda x: x.argmax(-1),
        normal((8, 32)),
        lambda x: x.argsort(dim=-1, descending=True, stable=True)[..., 0],
    ),
    "var": (
        lambda x: x.var(-1),
        normal((8, 32)),
        wide(lambda x: (x - x.mean(-1, True)).square().sum(-1) / max(x.shape[-1] - 1, 0)),
    ),
    "std_half": (
        lambda x: x.std(-1, correction=0),
        normal((8, 32), dtype=HALF),
        wide(lambda x: (x - x.mean(-1, True)).square().mean(-1).sqrt()),
    ),
    "logsumexp": (lambda x: x.logsumexp(-1), normal((8, 32)), wide(lambda x: x.logcumsumexp(-1)[..., -1])),
    "cumsum": (
        lambda x: x.cumsum(-1),
        normal((8, 32)),
        wide(lambda x: x @ x.new_ones(x.shape[-1], x.shape[-1]).triu()),
    ),
    "prod": (lambda x: x.prod(-1), normal((8, 4)), wide(lambda x: x.cumprod(-1)[..., -1])),
    "vector_norm": (
        lambda x: torch.linalg.vector_norm(x, dim=-1),
        normal((8, 32)),
        wide(lambda x: x.square().sum(-1).sqrt()),
    ),
    "count_nonzero": (torch.count_nonzero, normal((8, 16)), lambda x: (x != 0).sum()),
    "softmax": (lambda x: x.softmax(-1), normal((8, 32)), softmax),
    "softmax_half": (lambda x: F.softmax(x, -1), normal((8, 32), dtype=HALF), lambda x: softmax(x.float()).to(x.dtype)),
    "log_softmax_brain": (lambda x: x.log_softmax(-1), normal((8, 32), dtype=BRAIN), wide(log_softmax)),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
        normal((8, 32), 32, 32),
        lambda x, w, b: standardised(x) * w + b,
    ),
    "layer_norm_half": (
        lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
        normal((2, 4, 32), 32, 32, dtype=HALF),
        wide(lambda x, w, b: standardised(x) * w + b),
    ),
    "rms_norm_brain": (
        lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6),
        normal((8, 32), 32, dtype=BRAIN),
        wide(lambda x, w: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w),
    ),
    "group_norm": (
        F.group_norm,
        lambda: (torch.randn(2, 8, 6), 4),
        wide(lambda x, g: standardised(x.reshape(x.shape[0], g, -1)).view(x.shape)),
    ),
    "normalize": (
        lambda x: F.normalize(x, dim=-1),
        normal((8, 32)),
        wide(lambda x: x / x.square().sum(-1, True).sqrt().clamp(min=1e-12)),
    ),
    "mm": (torch.mm, normal((8, 16), (16, 16)), product),
    "mm_half": (torch.ops.aten.mm.default, normal((8, 64), (64, 16), dtype=HALF), wide(product)),
    "bmm_brain": (torch.bmm, normal((2, 8, 32), (2, 32, 8), dtype=BRAIN), wide(product)),
    "matmul": (torch.matmul, normal((2, 8, 16), (16, 4)), wide(product)),
    "mv": (torch.mv, normal((8, 32), 32), lambda a, v: (a * v).sum(-1)),
    "dot_half": (torch.dot, normal(64, 64, dtype=HALF), wide(lambda a, b: (a * b).sum())),
    "addmm": (torch.addmm, normal(16, (8, 32), (32, 16)), wide(lambda c, a, b: c + product(a, b))),
    "linear_half": (F.linear, normal((2, 4, 32), (16, 32), 16, dtype=HALF), wide(lambda x, w, b: x @ w.T + b)),
    "outer": (torch.outer, normal(8, 16), lambda a, b: a[:, None] * b[None, :]),
    "attention": (F.scaled_dot_product_attention, normal(*[(2, 2, 8, 16)] * 3), wide(attention)),
    "attention_brain": (F.scaled_dot_product_attention, normal(*[(1, 2, 8, 16)] * 3, dtype=BRAIN), wide(attention)),
    "conv1d": (F.conv1d, normal((2, 4, 16), (8, 4, 3)), wide(convolution)),
    "avg_pool": (lambda x: F.avg_pool1d(x, 2), normal((2, 4, 16)), wide(lambda x: x.unfold(-1, 2, 2).mean(-1))),
    "index_select": (lambda x, i: x.index_select(0, i), with_index((16, 8), 16, (12,)), lambda x, i: x[i]),
    "embedding_half": (lambda w, i: F.embedding(i, w), with_index((16, 8), 16, (2, 6), HALF), lambda w, i: w[i]),
    "gather": (
        lambda x, i: x.gather(1, i),
        with_index((8, 16), 16, (8, 4)),
        lambda x, i: x[torch.arange(len(i))[:, None], i],
    ),
    "index_add": (
        lambda x, i, s: x.index_add(0, i, s),
        lambda: (*with_index((8, 4), 8, (12,))(), torch.randn(12, 4)),
        wide(rows_added),
    ),
    "cross_entropy": (
        F.cross_entropy,
        with_index((8, 10), 10, (8,)),
        wide(lambda x, t: -log_softmax(x).gather(1, t[:, None]).mean()),
    ),
    "masked_fill": (
        lambda x, m: x.masked_fill(m, 2.0),
        lambda: (torch.randn(8, 16), torch.rand(8, 16) < 0.5),
        lambda x, m: torch.where(m, 2.0, x),
    ),
    "topk_values": (
        lambda x, k: x.topk(k).values,
        lambda: (torch.randn(8, 32), 4),
        lambda x, k: x.sort(descending=True).values[..., :k],
    ),
    "searchsorted": (
        torch.searchsorted,
        lambda: (torch.randn(16).sort().values, torch.randn(8)),
        lambda s, x: (s < x[..., None]).sum(-1),
    ),
    "cat": (
        torch.cat,
        lambda: ([torch.randn(4, 8), torch.randn(4, 8)],),
        lambda parts: torch.stack([row for part in parts for row in part]),
    ),
    "tril": (
        torch.tril,
        normal((8, 8)),
        lambda x: x * (torch.arange(x.shape[-1]) <= torch.arange(x.shape[-2])[:, None]),
    ),
    "gelu_half": (F.gelu, normal((8, 32), dtype=HALF), wide(lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2)),
    "silu_brain": (F.silu, normal((8, 32), dtype=BRAIN), lambda x: x * torch.sigmoid(x)),
    "softplus": (F.softplus, normal((8, 32)), lambda x: torch.log1p(torch.exp(x))),
    "relu": (torch.relu, normal((8, 32)), lambda x: torch.where(x > 0, x, 0)),
    "lerp": (torch.lerp, lambda: (torch.randn(8, 16), torch.randn(8, 16), 0.25), lambda a, b, w: a + w * (b - a)),
    "log": (torch.log, lambda: (torch.rand(8, 16) + 0.1,), wide(lambda x: x.log2() * math.log(2))),
    "mse_loss_half": (F.mse_loss, normal((8, 16), (8, 16), dtype=HALF), wide(lambda a, b: (a - b).square().mean())),
    "add": (torch.ops.aten.add, normal((8, 16), 16), lambda a, b: a - (-b)),
}
