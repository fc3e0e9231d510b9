"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import DEVICE, FP32, rand, randint, randn, unit_rms


def liger_llama4_rope():
    from liger_kernel.transformers.llama4_rope import liger_llama4_text_rotary_pos_emb as op

    def reference(q, k, freqs_cis):
        cos, sin = freqs_cis.real[:, :, None], freqs_cis.imag[:, :, None]
        pairs = (t.float().unflatten(-1, (-1, 2)).unbind(-1) for t in (q, k))
        new_q, new_k = (torch.stack((x * cos - y * sin, x * sin + y * cos), -1).flatten(-2) for x, y in pairs)
        return new_q.to(q.dtype), new_k.to(k.dtype)

    angles = torch.arange(128)[None, :, None] * 500000.0 ** (-torch.arange(32) / 32)
    freqs_cis = torch.complex(angles.cos(), angles.sin()).to(DEVICE)
    return op, (randn(2, 128, 8, 64), randn(2, 128, 2, 64), freqs_cis), {}, reference


def liger_linear_jsd():
    from liger_kernel.transformers.functional import liger_fused_linear_jsd as op

    def reference(student, student_head, teacher, teacher_head, labels, jsd_beta, temperature):
        log_q = (student.float() @ student_head.float().T / temperature).log_softmax(-1)
        log_p = (teacher.float() @ teacher_head.float().T / temperature).log_softmax(-1).detach()
        top = torch.maximum(log_p, log_q).detach()
        log_m = top + (jsd_beta * (log_p - top).exp() + (1 - jsd_beta) * (log_q - top).exp()).log()
        loss = jsd_beta * log_p.exp() * (log_p - log_m) + (1 - jsd_beta) * log_q.exp() * (log_q - log_m)
        kept = labels != -100
        return loss[kept].sum() / kept.sum().clamp(min=1)

    labels = randint(0, 1024, 128)
    labels[::8] = -100
    args = randn(128, 256), randn(1024, 256) / 16, randn(128, 512), randn(1024, 512) / 16, labels
    return op, args, {"jsd_beta": 0.5, "temperature": 2.0}, reference


def fla_parallel_based():
    from fla.ops.based import parallel_based as op

    def reference(q, k, v):
        scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) * q.shape[-1] ** -0.5
        weights = (1 + scores + scores.square() / 2).tril()  # exp to second order
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-6)
        return torch.einsum("bhts,bshd->bthd", weights, v.float()).to(q.dtype)

    return op, (randn(2, 256, 4, 16), randn(2, 256, 4, 16), randn(2, 256, 4, 64)), {}, reference


def fla_sigmoidglu():
    from fla.modules.activations import sigmoidglu as op

    def reference(x, y):
        return (x.float().sigmoid() * y.float()).to(x.dtype)

    return op, (randn(2, 64, 1024), randn(2, 64, 1024)), {}, reference


def fla_rms_norm_gated():
    from fla.modules.norm.fused_norm_gate import rms_norm_gated as op

    def reference(x, g, weight, bias, eps):
        y = unit_rms(x.float(), eps) * weight.float() + (0 if bias is None else bias.float())
        return (y * F.silu(g.float())).to(x.dtype)

    return op, (randn(2, 64, 4, 128), randn(2, 64, 4, 128), randn(128), None), {"eps": 1e-5}, reference


def conch_gemma_rms_norm():
    from conch.ops.normalization.gemma_rms_norm import gemma_rms_norm as op

    def reference(x, weight, eps):
        return (unit_rms(x.float(), eps) * (1 + weight.float())).to(x.dtype)

    return op, (randn(128, 2048), randn(2048) / 10, 1e-6), {}, reference


def conch_fp8_quant():
    from conch.ops.quantization.fp8 import scaled_fp8_quant as op

    def reference(x, scale):
        return (x.float() * scale.float().reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    return op, (randn(128, 1024), torch.tensor([0.021], device=DEVICE)), {}, reference


def mamba_state_passing():
    from mamba_ssm.ops.triton.ssd_state_passing import state_passing as op

    def reference(states, log_decay, initial):
        seen = [initial.float()]  # the state on entry to each chunk, then the final one
        for added, decay in zip(states.float().unbind(1), log_decay.float().exp().unbind(2)):
            seen.append(decay[..., None] * seen[-1] + added)
        return torch.stack(seen[:-1], 1).to(states.dtype), seen[-1]

    return op, (randn(2, 8, 4, 1024, dtype=FP32), -rand(2, 4, 8), randn(2, 4, 1024, dtype=FP32)), {}, reference


def bnb_dequantize_blockwise():
    from bitsandbytes.backends.triton.ops import dequantize_blockwise as op

    def reference(codes, absmax, levels, blocksize, dtype):
        block = torch.arange(codes.numel(), device=codes.device).view(codes.shape) // blocksize
        return (levels[codes.long()] * absmax[block]).to(dtype)

    codes, levels = randint(0, 256, 128, 512, dtype=torch.uint8), torch.linspace(-1, 1, 256, device=DEVICE) ** 3
    return op, (codes, 2 + rand(256), levels, 256, torch.bfloat16), {}, reference


def optimi_adan():
    from optimi import adan as op

    def reference(params, grads, means, diffs, squares, previous, *, lr, weight_decay, eps, step, triton, **betas):
        t, beta2 = step.add_(1).item(), betas["beta2"]
        rates = [(1 - beta) / (1 - beta**t) for beta in (betas["beta1"], beta2, betas["beta3"])]  # debiased
        for p, g, last, *moments in zip(params, grads, previous, means, diffs, squares):
            change = g.float() + last.float()  # the last gradient is kept negated
            targets = g.float(), change, (g.float() + beta2 * change).square()
            m, d, v = ((1 - r) * old.float() + r * new for old, new, r in zip(moments, targets, rates))
            p.copy_((p.float() - lr * (m + beta2 * d) / (v.sqrt() + eps)) / (1 + lr * weight_decay))
            for state, new in zip((*moments, last), (m, d, v, -g)):
                state.copy_(new)

    params, grads, means, diffs, roots, previous = (
        [randn(*s, dtype=FP32) / 10 for s in ((256, 128), (256,))] for _ in range(6)
    )
    kwargs = {"lr": 1e-2, "beta1": 0.98, "beta2": 0.92, "beta3": 0.99, "weight_decay": 0.02, "eps": 1e-6}
    kwargs |= {"triton": True, "step": torch.tensor(9, dtype=torch.int32)}  # the optimiser keeps step on the CPU
    return op, (params, grads, means, diffs, [r * r + 1e-3 for r in roots], previous), kwargs, reference


def torch_index_add():
    def reference(x, dim, index, source):
        rows, added = x.float().movedim(dim, 0), source.float().movedim(dim, 0)
        return rows.index_put((index.long(),), added, accumulate=True).movedim(0, dim).to(x.dtype)

    return torch.index_add, (randn(128, 512), 0, randint(0, 128, 256), randn(256, 512)), {}, reference


def torch_interpolate():
    def reference(x, size, mode, align_corners):
        y = x.float()
        for n in size:  # resizes the height, then swaps it with the width
            length = y.shape[-2]
            at = ((torch.arange(n, device=x.device, dtype=y.dtype) + 0.5) * (length / n) - 0.5).clamp(min=0)
            low, share = at.long(), at.frac()[:, None]
            y = ((1 - share) * y[..., low, :] + share * y[..., (low + 1).clamp(max=length - 1), :]).mT
        return y.to(x.dtype)

    kwargs = {"size": (48, 64), "mode": "bilinear", "align_corners": False}
    return F.interpolate, (randn(2, 16, 24, 32),), kwargs, reference


KERNELS = {
    "liger_llama4_rope": liger_llama4_rope,
    "liger_linear_jsd": liger_linear_jsd,
    "fla_parallel_based": fla_parallel_based,
    "fla_sigmoidglu": fla_sigmoidglu,
    "fla_rms_norm_gated": fla_rms_norm_gated,
    "conch_gemma_rms_norm": conch_gemma_rms_norm,
    "conch_fp8_quant": conch_fp8_quant,
    "mamba_state_passing": mamba_state_passing,
    "bnb_dequantize_blockwise": bnb_dequantize_blockwise,
    "optimi_adan": optimi_adan,
    "torch_index_add": torch_index_add,
    "torch_interpolate": torch_interpolate,
}
