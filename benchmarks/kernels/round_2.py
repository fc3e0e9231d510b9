"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import DEVICE, FP32, ints, rand, randint, randn, unit_rms


def liger_modulated_rms_norm():
    from liger_kernel.transformers.functional import liger_modulated_rms_norm as op

    def reference(x, weight, scale, shift, eps=1e-6):
        y = unit_rms(x.float(), eps) * weight.float()
        return (y * (1 + scale.float()[:, None]) + shift.float()[:, None]).to(x.dtype)

    return op, (randn(2, 128, 512), randn(512), randn(2, 512) / 10, randn(2, 512) / 10), {"eps": 1e-6}, reference


def liger_embedding():
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    def reference(table, indices):
        return F.embedding(indices, table)

    args = randn(1000, 256, dtype=FP32), randint(0, 1000, 4, 128)  # its own tests are in float32
    return LigerEmbeddingFunction.apply, args, {}, reference


def liger_relu_squared():
    from liger_kernel.transformers.functional import liger_relu_squared as op

    def reference(x):
        return F.relu(x).square()

    return op, (randn(2, 128, 512),), {}, reference


def fla_parallel_attn():
    from fla.ops.attn import parallel_attn as op

    def reference(q, k, v):
        keys, values = (x.float().repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), values).to(q.dtype)

    return op, (randn(2, 256, 4, 64), randn(2, 256, 2, 64), randn(2, 256, 2, 64)), {}, reference


def fla_addmm():
    from fla.ops.utils.matmul import addmm as op

    def reference(x, a, b):
        return (x.float() + a.float() @ b.float()).to(a.dtype)

    return op, (randn(256), randn(2, 128, 512), randn(512, 256) / 16), {}, reference


def conch_copy_blocks():
    from conch.ops.vllm.copy_blocks import copy_blocks as op

    def reference(key_caches, value_caches, block_mapping):
        for cache in (*key_caches, *value_caches):
            for source, destination in block_mapping.tolist():
                cache[destination] = cache[source]

    keys, values = ([randn(64, 16 * 2 * 64) for _ in range(2)] for _ in range(2))
    return op, (keys, values, torch.randperm(64, device=DEVICE)[:24].view(12, 2).clone()), {}, reference


def bnb_quantize_blockwise():
    from bitsandbytes.backends.triton.ops import quantize_blockwise as op

    def reference(x, code, blocksize):
        blocks = F.pad(x.float().flatten(), (0, -x.numel() % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(1)
        unit = (blocks / absmax[:, None]).flatten()[: x.numel()]
        return (unit[:, None] - code).abs().argmin(1).to(torch.uint8).view(x.shape), absmax

    decades = [10.0 ** (i - 6) * (0.1 + 0.9 * (torch.arange(2**i) + 0.5) / 2**i) for i in range(7)]
    positive = torch.cat(decades)  # the signed dynamic 8-bit code: 127 values a sign, 0 and 1
    code = torch.cat((-positive, positive, torch.tensor([0.0, 1.0]))).sort().values.to(DEVICE)
    return op, (randn(128, 512), code, 256), {}, reference


def bnb_adam_32bit():
    from bitsandbytes.backends.triton.ops import optimizer_update_32bit

    def op(g, p, m, v, beta1, beta2, eps, weight_decay, step, lr):
        optimizer_update_32bit("adam", g, p, m, v, None, 0.0, 0.0, beta1, beta2, 0.0, 0.0, eps, weight_decay, step, lr,
                               1.0)  # fmt: skip

    def reference(g, p, m, v, beta1, beta2, eps, weight_decay, step, lr):
        m.copy_(beta1 * m + (1 - beta1) * g.float())
        v.copy_(beta2 * v + (1 - beta2) * g.float().square())
        update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)
        p.copy_(p.float() * (1 - lr * weight_decay) - lr * update)

    g, p = randn(256, 512) / 10, randn(256, 512) / 10
    m, v = randn(256, 512, dtype=FP32) / 10, 1e-3 + 1e-2 * rand(256, 512)
    return op, (g, p, m, v, 0.9, 0.999, 1e-8, 0.01, 10, 1e-2), {}, reference


def mamba_selective_state_update():
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update as op

    def reference(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus=False):
        step = dt.float() + dt_bias
        step = (F.softplus(step) if dt_softplus else step)[..., None]
        new = state.float() * (step * A).exp() + step * B.float()[:, None] * x.float()[..., None]
        state.copy_(new)
        return (((new * C.float()[:, None]).sum(-1) + D * x.float()) * F.silu(z.float())).to(x.dtype)

    args = randn(2, 2048, 16), randn(2, 2048), randn(2, 2048), -1 - rand(2048, 16), randn(2, 16), randn(2, 16)
    kwargs = {"D": randn(2048, dtype=FP32), "z": randn(2, 2048), "dt_bias": rand(2048) - 4, "dt_softplus": True}
    return op, args, kwargs, reference


def mlstm_recurrent_step():
    from mlstm_kernels.torch.recurrent import mlstm_recurrent_step__triton as op

    def reference(q, k, v, i, f, c, n, m, eps=1e-6):
        query, key, decayed = q.float() * q.shape[-1] ** -0.5, k.float(), F.logsigmoid(f.float()) + m
        new_m = torch.maximum(decayed, i.float())
        forget, write = (decayed - new_m).exp(), (i.float() - new_m).exp()
        new_c = forget[..., None] * c + (write * key)[..., None] * v.float()[..., None, :]
        new_n = forget * n + write * key
        denominator = torch.maximum((query * new_n).sum(-1, keepdim=True).abs(), (-new_m).exp()) + eps
        return ((query[..., None] * new_c).sum(-2) / denominator).to(v.dtype), (new_c, new_n, new_m)

    inputs = randn(2, 4, 64), randn(2, 4, 64), randn(2, 4, 128), randn(2, 4, 1), 3 + randn(2, 4, 1)
    state = randn(2, 4, 64, 128, dtype=FP32), randn(2, 4, 64, dtype=FP32), randn(2, 4, 1, dtype=FP32)
    return op, (*inputs, *state), {}, reference


def flashinfer_add_rms_norm():
    from flashinfer.triton.norm import rms_norm_add_residual as op

    def reference(x, residual, weight, eps):
        total = x.float() + residual.float()
        residual.copy_(total)
        x.copy_(unit_rms(total, eps) * weight.float())

    return op, (randn(99, 1024), randn(99, 1024), randn(1024), 1e-6), {}, reference


def torch_ctc_loss():
    def op(logits, targets, input_lengths, target_lengths):  # its backward assumes a log_softmax in front
        return F.ctc_loss(logits.log_softmax(-1), targets, input_lengths, target_lengths, reduction="none")

    def reference(logits, targets, input_lengths, target_lengths):
        never = -1e30  # finite, to keep NaN out of the gradient
        path = torch.stack((torch.zeros_like(targets), targets), -1).flatten(1).long()
        path = F.pad(path, (0, 1))  # blank, label, blank, ..., blank
        may_skip = (path != 0) & (path != F.pad(path, (2, 0))[:, :-2])
        emitted = logits.log_softmax(-1).gather(2, path.expand(len(logits), -1, -1))
        alpha = F.pad(logits.new_zeros(len(path), 1), (0, path.shape[1] - 1), value=never)
        for t, now in enumerate(emitted):
            before = F.pad(alpha, (2, 0), value=never)
            ways = torch.stack((alpha, before[:, 1:-1], before[:, :-2].masked_fill(~may_skip, never)))
            alpha = torch.where((t < input_lengths)[:, None], ways.logsumexp(0) + now, alpha)
        ends = torch.stack((2 * target_lengths, 2 * target_lengths + 1), 1).long()
        loss = -F.pad(alpha, (1, 0), value=never).gather(1, ends).logsumexp(1)
        return loss.masked_fill(loss > -never / 2, torch.inf)

    lengths = ints(50, 50, 42, 35, dtype=torch.int64), ints(15, 10, 12, 7, dtype=torch.int64)
    return op, (randn(50, 4, 20, dtype=FP32), randint(1, 20, 4, 15), *lengths), {}, reference


KERNELS = {
    "liger_modulated_rms_norm": liger_modulated_rms_norm,
    "liger_embedding": liger_embedding,
    "liger_relu_squared": liger_relu_squared,
    "fla_parallel_attn": fla_parallel_attn,
    "fla_addmm": fla_addmm,
    "conch_copy_blocks": conch_copy_blocks,
    "bnb_quantize_blockwise": bnb_quantize_blockwise,
    "bnb_adam_32bit": bnb_adam_32bit,
    "mamba_selective_state_update": mamba_selective_state_update,
    "mlstm_recurrent_step": mlstm_recurrent_step,
    "flashinfer_add_rms_norm": flashinfer_add_rms_norm,
    "torch_ctc_loss": torch_ctc_loss,
}
