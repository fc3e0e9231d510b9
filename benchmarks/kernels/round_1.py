"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import DEVICE, DTYPE, FP32, ints, rand, randint, randn


def liger_jsd():
    from liger_kernel.transformers.functional import liger_jsd as op

    def reference(log_q, log_p, shift_labels=None, beta=0.5, ignore_index=-100):
        student, teacher = log_q.float(), log_p.detach().float()  # the teacher gets no gradient
        q, p = student.exp(), teacher.exp()
        if beta == 0:
            terms = p * (teacher - student)
        elif beta == 1:
            terms = q * (student - teacher)
        else:
            log_m = torch.lerp(q, p, beta).log()
            terms = beta * p * (teacher - log_m) + (1 - beta) * q * (student - log_m)
        rows = terms.sum(-1)
        if shift_labels is not None:
            rows = rows[shift_labels != ignore_index]
        return (rows.sum() / max(len(rows), 1)).to(log_q.dtype)

    log_q, log_p = (randn(128, 3200, dtype=FP32).log_softmax(-1).to(DTYPE) for _ in range(2))
    labels = randint(0, 3200, 128)
    labels[::7] = -100
    return op, (log_q, log_p, labels), {"beta": 0.5}, reference


def liger_qwen2vl_mrope():
    from liger_kernel.transformers.functional import liger_qwen2vl_mrope as op

    def reference(q, k, cos, sin, mrope_section):
        def select(table):  # time, height and width each own a section of the channels
            parts = table.detach().float().split(list(mrope_section) * 2, -1)
            return torch.cat([part[i % 3] for i, part in enumerate(parts)], -1)[:, None]

        def rotate(x):
            low, high = x.float().chunk(2, -1)
            return (x.float() * select(cos) + torch.cat((-high, low), -1) * select(sin)).to(x.dtype)

        return rotate(q), rotate(k)

    q, k = (randn(2, 128, heads, 128).transpose(1, 2) for heads in (8, 2))
    frequencies = 1e6 ** -(torch.arange(64, device=DEVICE) / 64)
    angles = (randint(0, 128, 3, 2, 128, 1) * frequencies).repeat(1, 1, 1, 2)
    return op, (q, k, angles.cos().to(DTYPE), angles.sin().to(DTYPE), [16, 24, 24]), {}, reference


def fla_recurrent_delta_rule():
    from fla.ops.delta_rule import fused_recurrent_delta_rule as op

    def reference(q, k, v, beta, initial_state, output_final_state=False):
        state, out = initial_state.float(), []
        for q_t, k_t, v_t, beta_t in zip(*(x.float().unbind(1) for x in (q, k, v, beta))):
            error = v_t - (state * k_t[..., None]).sum(-2)
            state = state + k_t[..., None] * (beta_t[..., None] * error)[..., None, :]
            out.append((state * q_t[..., None]).sum(-2) * q.shape[-1] ** -0.5)
        return torch.stack(out, 1).to(q.dtype), state if output_final_state else None

    k = F.normalize(randn(2, 100, 4, 64, dtype=FP32), dim=-1).to(DTYPE)
    args = randn(2, 100, 4, 64), k, randn(2, 100, 4, 64), randn(2, 100, 4).sigmoid()
    return op, args, {"initial_state": randn(2, 4, 64, 64, dtype=FP32), "output_final_state": True}, reference


def fla_mean_pooling():
    from fla.ops.utils.pooling import mean_pooling as op

    def reference(x, chunk_size):
        return torch.stack([chunk.mean(1) for chunk in x.float().split(chunk_size, 1)], 1).to(x.dtype)

    return op, (randn(2, 500, 4, 64), 64), {}, reference


def conch_varlen_attention():
    from conch.ops.attention.varlen_attention import varlen_attention as op

    def reference(query, key_cache, value_cache, cu_seqlens_q, max_seqlen_q, seq_lens, max_seqlen_k, table, causal):
        out, bounds = torch.zeros_like(query), cu_seqlens_q.tolist()
        group = query.shape[1] // key_cache.shape[2]
        for start, end, length, blocks in zip(bounds, bounds[1:], seq_lens.tolist(), table.long()):
            k, v = (c[blocks].flatten(0, 1)[:length].repeat_interleave(group, 1) for c in (key_cache, value_cache))
            scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), k.float()) * query.shape[-1] ** -0.5
            if causal:  # the queries are the last tokens of their sequence
                future = torch.ones(end - start, length, dtype=torch.bool, device=query.device)
                scores = scores.masked_fill(future.triu(length - (end - start) + 1), -torch.inf)
            out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()).to(query.dtype)
        return out

    caches = randn(32, 16, 2, 64), randn(32, 16, 2, 64)
    table = torch.randperm(32, device=DEVICE).view(4, 8).int()
    args = randn(320, 8, 64), *caches, ints(0, 128, 165, 255, 320), 128, ints(128, 37, 90, 65), 128, table
    return op, args, {"causal": True}, reference


def conch_scaled_gemm():
    from conch.ops.quantization.gemm import scaled_gemm as op

    def reference(a, b, scale_a, scale_b, output_dtype, bias=None):
        out = (scale_a * (a.float() @ b.float()) * scale_b.T).to(output_dtype)
        return out if bias is None else out + bias

    a, b = randint(-32, 32, 128, 512, dtype=torch.int8), randint(-32, 32, 256, 512, dtype=torch.int8).T
    scale_a, scale_b = 0.01 + 0.01 * rand(128, 1), 0.01 + 0.01 * rand(256, 1)
    return op, (a, b, scale_a, scale_b, DTYPE), {"bias": randn(256)}, reference


def mamba_swiglu():
    from mamba_ssm.ops.triton.k_activations import swiglu as op

    def reference(xy):
        x, y = xy.float().chunk(2, -1)
        return (F.silu(x) * y).to(xy.dtype)

    return op, (randn(2, 128, 1024),), {}, reference


def flash_add_layer_norm():
    from flash_attn.ops.triton.layer_norm import layer_norm_fn as op

    def reference(x, weight, bias, residual, eps=1e-6, prenorm=False):
        total = x.float() + residual.float()
        y = F.layer_norm(total, x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)
        return (y, total.to(residual.dtype)) if prenorm else y

    args = randn(2, 128, 768), randn(768), randn(768)
    return op, args, {"residual": randn(2, 128, 768), "eps": 1e-6, "prenorm": True}, reference


def optimi_adamw():
    from optimi import adamw as op

    def reference(params, grads, exp_avgs, exp_avg_sqs, *, lr, beta1, beta2, weight_decay, eps, step, triton):
        t = step.add_(1).item()
        b1, b2 = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in (beta1, beta2))  # debiased betas
        for p, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs):
            new_m, new_v = b1 * m.float() + (1 - b1) * g.float(), b2 * v.float() + (1 - b2) * g.float().square()
            p.copy_(p.float() * (1 - lr * weight_decay) - lr * new_m / (new_v.sqrt() + eps))
            m.copy_(new_m)
            v.copy_(new_v)

    params, grads, means, roots = ([randn(*s, dtype=FP32) / 10 for s in ((256, 128), (256,))] for _ in range(4))
    kwargs = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-6, "triton": True}
    kwargs["step"] = torch.tensor(9, dtype=torch.int32)  # the optimiser keeps it on the CPU
    return op, (params, grads, means, [r * r + 0.01 for r in roots]), kwargs, reference


def ao_fp8_act_quant():
    from torchao.kernel.blockwise_quantization import fp8_blockwise_act_quant as op

    def reference(x, block_size=128):
        blocks = x.float().unflatten(-1, (-1, block_size))
        scale = blocks.abs().amax(-1) / 448
        return (blocks / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn), scale

    return op, (randn(256, 512), 128), {}, reference


def ao_permute_indices():
    from torchao.prototype.moe_training.ep.kernels import generate_permute_indices as op

    def reference(counts, experts_per_rank, num_ranks, max_len, alignment):
        tokens = torch.arange(int(counts.sum()), dtype=torch.int32, device=counts.device).split(counts.tolist())
        indices = torch.full((max_len,), -1, dtype=torch.int32, device=counts.device)
        sizes = []
        for expert in range(experts_per_rank):
            own, start = torch.cat(tokens[expert::experts_per_rank]), sum(sizes)
            indices[start : start + len(own)] = own
            sizes.append(max(1, -(-len(own) // alignment)) * alignment)
        sizes = torch.tensor(sizes, dtype=torch.int32, device=counts.device)
        return indices, sizes, sizes.cumsum(0).int()

    return op, (randint(0, 64, 32, dtype=torch.int32), 8, 4, 4096, 32), {}, reference


def torch_grid_sample():
    def reference(image, grid, align_corners=False):  # bilinear, with zeros outside
        def weights(coordinate, size):
            unit = (coordinate.float() + 1) / 2
            position = unit * (size - 1) if align_corners else unit * size - 0.5
            low, pixels = position.floor()[..., None], torch.arange(size, device=image.device)
            fraction = position[..., None] - low
            return (pixels == low) * (1 - fraction) + (pixels == low + 1) * fraction

        rows, columns = weights(grid[..., 1], image.shape[2]), weights(grid[..., 0], image.shape[3])
        return (torch.einsum("nchw,nijw->ncijh", image.float(), columns) * rows[:, None]).sum(-1).to(image.dtype)

    args = randn(2, 8, 24, 32, dtype=FP32), 2.2 * rand(2, 16, 20, 2) - 1.1
    return F.grid_sample, args, {"align_corners": False}, reference


KERNELS = {
    "liger_jsd": liger_jsd,
    "liger_qwen2vl_mrope": liger_qwen2vl_mrope,
    "fla_recurrent_delta_rule": fla_recurrent_delta_rule,
    "fla_mean_pooling": fla_mean_pooling,
    "conch_varlen_attention": conch_varlen_attention,
    "conch_scaled_gemm": conch_scaled_gemm,
    "mamba_swiglu": mamba_swiglu,
    "flash_add_layer_norm": flash_add_layer_norm,
    "optimi_adamw": optimi_adamw,
    "ao_fp8_act_quant": ao_fp8_act_quant,
    "ao_permute_indices": ao_permute_indices,
    "torch_grid_sample": torch_grid_sample,
}
