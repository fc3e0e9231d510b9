"""Ten more public kernels, which the engine was not built on. run.py runs them."""

import torch
import torch.nn.functional as F
from real_kernels import DEVICE, FP16, FP32, LIGER, Kernel, hidden, randn, rms_norm


def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


def total_variation(p, q, reduction="batchmean"):
    return (p.float() - q.float()).abs().sum() / 2 / len(p)


def sparsemax(x):
    ordered = x.float().sort(-1, descending=True).values
    count = torch.arange(1, x.shape[-1] + 1, device=x.device)
    threshold = ((ordered.cumsum(-1) - 1) / count).amax(-1, keepdim=True)
    return (x.float() - threshold).clamp(min=0).to(x.dtype)


def add_rms_norm(x, residual, w, eps):
    return rms_norm(x + residual, w, eps), x + residual


def silu_and_mul(x):
    half = x.shape[-1] // 2
    return F.silu(x[..., :half]) * x[..., half:]


def reshape_and_cache(key, value, key_cache, value_cache, slots):
    page, row = slots // key_cache.shape[1], slots % key_cache.shape[1]
    key_cache[page, row], value_cache[page, row] = key, value


def paged_attention(q, key_cache, value_cache, block_table, lengths):
    out, group = [], q.shape[1] // key_cache.shape[2]
    for row, pages, length in zip(q, block_table.long(), lengths.tolist()):
        k, v = (t[pages].flatten(0, 1)[:length].float().repeat_interleave(group, 1) for t in (key_cache, value_cache))
        weights = (torch.einsum("hd,nhd->hn", row.float(), k) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("hn,nhd->hd", weights, v))
    return torch.stack(out).to(q.dtype)


def hgrn(x, g):
    state, out = torch.zeros_like(x[:, 0], dtype=FP32), []
    for t in range(x.shape[1]):
        state = g[:, t].float().exp() * state + x[:, t].float()
        out.append(state)
    return torch.stack(out, 1).to(x.dtype), None


def segment_cumsum(s, reverse=False, cu_seqlens=None):
    parts = s.float().split(cu_seqlens.diff().tolist(), 1)
    return torch.cat([part.flip(1).cumsum(1).flip(1) if reverse else part.cumsum(1) for part in parts], 1)


def int_mm(a, b):
    return (a.double() @ b.double()).int()


def probabilities():
    return randn(64, 1024, dtype=FP32).softmax(-1)


def caches(make=randn):
    return make(32, 16, 2, 64), make(32, 16, 2, 64)


def cache_args():
    return randn(40, 2, 64), randn(40, 2, 64), *caches(), torch.randperm(512, device=DEVICE)[:40]


def paged_args():
    table = torch.randperm(32, device=DEVICE).int().view(4, 8)
    lengths = torch.tensor([128, 37, 90, 16], dtype=torch.int32, device=DEVICE)
    return randn(4, 8, 64, dtype=FP16), *caches(lambda *shape: randn(*shape, dtype=FP16)), table, lengths


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE)


def offsets():
    return torch.tensor([0, 50, 64, 200], dtype=torch.int32, device=DEVICE)


# fmt: off
KERNELS = {
    "fla_hgrn": Kernel("fla.ops.hgrn:fused_recurrent_hgrn", lambda: (randn(2, 64, 256), F.logsigmoid(randn(2, 64, 256))), hgrn),
    "fla_varlen_cumsum": Kernel("fla.ops.utils.cumsum:chunk_global_cumsum", lambda: (randn(1, 200, 4), False, offsets()), segment_cumsum),
    "conch_paged_attention": Kernel("conch.ops.attention.paged_attention:paged_attention", paged_args, paged_attention),
    "conch_reshape_and_cache": Kernel("conch.ops.vllm.reshape_and_cache:reshape_and_cache", cache_args, reshape_and_cache),
    "conch_silu_and_mul": Kernel("conch.ops.activation.silu_and_mul:silu_and_mul", lambda: (randn(128, 1024),), silu_and_mul),
    "liger_geglu": Kernel(LIGER + "geglu", lambda: (hidden(), hidden()), geglu),
    "liger_tvd": Kernel(LIGER + "tvd", lambda: (probabilities(), probabilities()), total_variation, {"reduction": "batchmean"}),
    "liger_sparsemax": Kernel(LIGER + "sparsemax", lambda: (randn(2, 64, 256, dtype=FP32),), sparsemax),
    "liger_add_rms_norm": Kernel(LIGER + "fused_add_rms_norm", lambda: (hidden(), hidden(), randn(512), 1e-6), add_rms_norm),
    "torch_int_mm": Kernel(torch._int_mm, lambda: (int8(128, 256), int8(64, 256).t()), int_mm),
}
# fmt: on
