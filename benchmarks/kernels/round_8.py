"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import itertools

import torch
import torch.nn.functional as F
from tensors import FP32, ints, rand, randn, unit_rms


def liger_neighborhood_attention():
    from liger_kernel.transformers.functional import liger_fused_neighborhood_attention as op

    def reference(q, k, v, kernel_size, dilation):
        at = torch.arange(q.shape[2], device=q.device)
        gap = (at[:, None] - at).abs()
        outside = (gap > kernel_size // 2 * dilation) | (gap % dilation != 0)
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.masked_fill(outside, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)

    return op, tuple(randn(2, 4, 128, 64) for _ in range(3)), {"kernel_size": 7, "dilation": 1}, reference


def liger_mhc_pre():
    from liger_kernel.transformers.functional import liger_mhc_pre as op

    def reference(x, h_pre):
        return (x.float() * h_pre.float()[..., None]).sum(-2).to(x.dtype)

    return op, (randn(2, 64, 4, 512), randn(2, 64, 4, dtype=FP32).sigmoid()), {}, reference


def fla_chunk_retention():
    from fla.ops.retention import chunk_retention as op

    def reference(q, k, v):
        at, heads = (torch.arange(size, device=q.device) for size in q.shape[1:3])
        scores = torch.einsum("bshd,bthd->bhst", q.float(), k.float()) * q.shape[-1] ** -0.5
        rate = 1 - (-5 - heads.to(scores.dtype)).exp2()
        scores = (scores * rate[:, None, None] ** (at[:, None] - at).clamp(min=0)).tril()
        return torch.einsum("bhst,bthd->bshd", scores, v.float()).to(q.dtype), None

    return op, (randn(2, 256, 4, 64), randn(2, 256, 4, 64), randn(2, 256, 4, 128)), {}, reference


def fla_fused_kl_div():
    from fla.modules.fused_kl_div import fused_kl_div_loss as op

    def reference(x, teacher_x, head, teacher_head):
        student = F.linear(x, head).float().log_softmax(-1)
        teacher = F.linear(teacher_x, teacher_head).detach().float().log_softmax(-1)
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True)

    return op, (randn(128, 256), randn(128, 256), randn(2048, 256) / 16, randn(2048, 256) / 16), {}, reference


def fla_kda_gate():
    from fla.ops.kda.gate import fused_kda_gate as op

    def reference(g, A_log, dt_bias):
        return -A_log.float().exp()[:, None] * F.softplus(g.float() + dt_bias.float().reshape(g.shape[-2:]))

    return op, (randn(2, 64, 4, 128), (1 + 15 * rand(4)).log(), -2 - 4 * rand(4 * 128)), {}, reference


def sage_varlen_attention():
    from sageattention import sageattn_varlen as op

    def reference(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal):
        queries, outputs = q.float().transpose(0, 1).split(cu_seqlens_q.diff().tolist(), 1), []
        keys, values = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (k, v))
        for query, (start, end) in zip(queries, itertools.pairwise(cu_seqlens_k.tolist())):
            scores = query @ keys[:, start:end].mT * q.shape[-1] ** -0.5
            future = torch.ones_like(scores, dtype=torch.bool).triu(1) & is_causal
            outputs.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ values[:, start:end])
        return torch.cat(outputs, 1).transpose(0, 1).to(q.dtype)

    qkv = randn(512, 8, 64), randn(512, 2, 64), randn(512, 2, 64)
    return op, (*qkv, ints(0, 100, 356, 512), ints(0, 100, 356, 512), 256, 256), {"is_causal": True}, reference


def mamba_bmm_chunk():
    from mamba_ssm.ops.triton.ssd_bmm import _bmm_chunk_fwd as op

    def reference(a, b, chunk_size, output_dtype):
        padding = 0, 0, 0, 0, 0, -a.shape[1] % chunk_size
        a, b = (F.pad(t.float(), padding).unflatten(1, (-1, chunk_size)) for t in (a, b))
        return torch.einsum("bcmgk,bcngk->bcgmn", a, b).to(output_dtype)

    return op, (randn(2, 512, 2, 128), randn(2, 512, 2, 128), 256), {"output_dtype": FP32}, reference


def ao_fp8_weight_quant():
    from torchao.kernel.blockwise_quantization import fp8_blockwise_weight_quant as op

    def reference(weight, block_size):
        tiles = weight.float().unflatten(1, (-1, block_size)).unflatten(0, (-1, block_size))
        scale = tiles.abs().amax((1, 3)) / 448
        return (tiles / scale[:, None, :, None]).reshape(weight.shape).to(torch.float8_e4m3fn), scale

    return op, (randn(256, 512) / 16, 128), {}, reference


def bnb_ademamix_32bit():
    from bitsandbytes.backends.triton.ops import optimizer_update_32bit as update

    def op(g, p, means, v, beta1, beta2, beta3, alpha, eps, weight_decay, step, lr):
        update("ademamix", g, p, means, v, None, 0.0, 0.0, beta1, beta2, beta3, alpha, eps, weight_decay, step, lr, 1.0)

    def reference(g, p, means, v, beta1, beta2, beta3, alpha, eps, weight_decay, step, lr):
        for state, beta, new in zip((*means, v), (beta1, beta3, beta2), (g.float(), g.float(), g.float().square())):
            state.copy_(beta * state + (1 - beta) * new)
        fast, slow = means
        direction = (fast / (1 - beta1**step) + alpha * slow) / ((v / (1 - beta2**step)).sqrt() + eps)
        p.copy_(p.float() * (1 - lr * weight_decay) - lr * direction)

    g, p = randn(256, 512) / 10, randn(256, 512) / 10
    means, v = randn(2, 256, 512, dtype=FP32) / 50, 1e-3 + 1e-2 * rand(256, 512)
    kwargs = {"beta1": 0.9, "beta2": 0.999, "beta3": 0.9999, "alpha": 5.0, "eps": 1e-8, "weight_decay": 0.01}
    return op, (g, p, means, v), kwargs | {"step": 1000, "lr": 1e-2}, reference


def flashinfer_rms_norm():
    from flashinfer.triton.norm import rms_norm as op

    def reference(x, weight, out, eps):
        out.copy_(unit_rms(x.float(), eps) * weight.float())

    x = randn(128, 1024)
    return op, (x, 1 + randn(1024) / 10, torch.zeros_like(x), 1e-6), {}, reference


def tv_deform_conv2d():
    from torchvision.ops import deform_conv2d as op

    def reference(x, offset, weight, bias, padding, mask):
        sizes = len(x), *weight.shape[2:], *offset.shape[2:]
        grids = torch.meshgrid(*(torch.arange(size, device=x.device) for size in sizes), indexing="ij")
        image, tap_y, tap_x, out_y, out_x = (grid.flatten(1, 2) for grid in grids)
        rows, cols = out_y + tap_y - padding + offset[:, 0::2], out_x + tap_x - padding + offset[:, 1::2]
        framed, samples = F.pad(x, (1, 1, 1, 1)), 0  # everything outside the image reads the frame of zeros
        for down, right in itertools.product((0, 1), repeat=2):
            row = (rows.floor().long() + down).clamp(-1, x.shape[2]) + 1
            col = (cols.floor().long() + right).clamp(-1, x.shape[3]) + 1
            share = (rows % 1 if down else 1 - rows % 1) * (cols % 1 if right else 1 - cols % 1)
            samples = samples + framed[image, :, row, col] * (share * mask)[..., None]
        return torch.einsum("bthwc,oct->bohw", samples, weight.flatten(2)) + bias[:, None, None]

    x, offset, weight, bias = (randn(*s, dtype=FP32) for s in ((2, 16, 20, 20), (2, 18, 20, 20), (32, 16, 3, 3), (32,)))
    return op, (x, offset, weight / 12, bias), {"padding": 1, "mask": rand(2, 9, 20, 20)}, reference


def torch_group_norm():
    def reference(x, num_groups, weight, bias, eps):
        groups = x.float().unflatten(1, (num_groups, -1)).flatten(2)
        normed = unit_rms(groups - groups.mean(-1, keepdim=True), eps).reshape(x.shape)
        return (normed.movedim(1, -1) * weight.float() + bias.float()).movedim(-1, 1).to(x.dtype)

    return F.group_norm, (randn(2, 128, 16, 16), 32, 1 + randn(128) / 10, randn(128) / 10), {"eps": 1e-5}, reference


KERNELS = {
    "liger_neighborhood_attention": liger_neighborhood_attention,
    "liger_mhc_pre": liger_mhc_pre,
    "fla_chunk_retention": fla_chunk_retention,
    "fla_fused_kl_div": fla_fused_kl_div,
    "fla_kda_gate": fla_kda_gate,
    "sage_varlen_attention": sage_varlen_attention,
    "mamba_bmm_chunk": mamba_bmm_chunk,
    "ao_fp8_weight_quant": ao_fp8_weight_quant,
    "bnb_ademamix_32bit": bnb_ademamix_32bit,
    "flashinfer_rms_norm": flashinfer_rms_norm,
    "tv_deform_conv2d": tv_deform_conv2d,
    "torch_group_norm": torch_group_norm,
}
