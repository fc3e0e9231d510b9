"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import DEVICE, FP32, rand, randint, randn, unit_rms


def liger_grpo_loss():
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss as op

    def log_probabilities(logits, ids, temperature):
        return (logits[:, :-1].float() / temperature).log_softmax(-1).gather(-1, ids[..., None])[..., 0]

    def reference(logits, old_logp, ref_logp, ids, advantages, mask, temperature, beta, eps_low, eps_high):
        logp, gain = log_probabilities(logits, ids, temperature), advantages[:, None]
        ratio, kl = (logp - old_logp).exp(), (ref_logp - logp).expm1() - (ref_logp - logp)
        free, bounded = ratio * gain, ratio.clamp(1 - eps_low, 1 + eps_high) * gain
        loss = beta * kl - torch.minimum(free, bounded)
        return loss * mask, kl.detach() * mask, (bounded < free).float() * mask  # the last two are only for logging

    logits, ids = randn(4, 33, 2048), randint(0, 2048, 4, 32)
    old_logp, ref_logp = (log_probabilities(logits, ids, 0.9) + randn(4, 32, dtype=FP32) / 3 for _ in range(2))
    mask = (torch.arange(32) < torch.tensor([32, 20, 27, 9])[:, None]).to(DEVICE, torch.int32)
    kwargs = {"temperature": 0.9, "beta": 0.04, "eps_low": 0.2, "eps_high": 0.4}
    return op, (logits, old_logp, ref_logp, ids, randn(4, dtype=FP32), mask), kwargs, reference


def liger_mhc_coeffs():
    from liger_kernel.transformers.functional import liger_mhc_coeffs as op

    def reference(x, phi, b, alpha_pre, alpha_post, alpha_res, tmax=20):
        n, eps = x.shape[-2], 1e-6
        mix = unit_rms(x.float().flatten(-2), eps) @ phi.float()
        res = (alpha_res * mix[..., 2 * n :] + b[2 * n :]).unflatten(-1, (n, n)).softmax(-1) + eps
        for dim in [-2] + [-1, -2] * (tmax - 1):  # Sinkhorn: columns and rows in turn
            res = res / (res.sum(dim, keepdim=True) + eps)
        pre, post = alpha_pre * mix[..., :n] + b[:n], alpha_post * mix[..., n : 2 * n] + b[n : 2 * n]
        return pre.sigmoid(), 2 * post.sigmoid(), res

    alphas = (torch.tensor(1.0, device=DEVICE) for _ in range(3))
    return op, (randn(2, 32, 4, 128), randn(512, 24) * 0.02, randn(24, dtype=FP32) / 10, *alphas), {}, reference


def fla_triadic_gdn():
    from fla.ops.triadic_gdn import chunk_triadic_gdn as op

    def reference(q, k, v, k2, q2, g, beta):
        queries, keys = (b.float()[..., None, None] * a.float()[..., None, :, None] for a, b in ((q, q2), (k, k2)))
        state, outputs = 0, []  # batch, head, slice, key, value
        for query, key, value, gate, rate in zip(*(t.float().unbind(1) for t in (queries, keys, v, g, beta))):
            state = state * gate.exp()[..., None, None]
            state = state + key * (rate[..., None] * (value - (key * state).sum((2, 3))))[:, :, None, None]
            outputs.append((query * state).sum((2, 3)) * q.shape[-1] ** -0.5)
        return torch.stack(outputs, 1).to(v.dtype), None

    q, k, k2, q2 = (F.normalize(randn(2, 128, 2, width), dim=-1) for width in (64, 64, 4, 4))
    g, beta = F.logsigmoid(randn(2, 128, 2, 4, dtype=FP32)) / 10, randn(2, 128, 2).sigmoid()
    return op, (q, k, randn(2, 128, 2, 64), k2, q2, g, beta), {}, reference


def fla_dynamic_conv():
    from fla.modules.dynamic_conv import dynamic_conv1d as op

    def reference(x, h, w1, w2, bias, activation=None):
        taps = F.linear(F.linear(h.float(), w1.float()), w2.float(), bias.float()).unflatten(-1, (x.shape[-1], -1))
        windows = F.pad(x.float(), (0, 0, taps.shape[-1] - 1, 0)).unfold(1, taps.shape[-1], 1)
        y = (taps * windows).sum(-1)
        return (F.silu(y) if activation else y).to(x.dtype), None

    weights = randn(16, 256) / 16, randn(256 * 4, 16) / 8, randn(256 * 4) / 10
    return op, (randn(2, 128, 256), randn(2, 128, 256), *weights), {"activation": "silu"}, reference


def conch_quantize_fp4():
    from conch.ops.quantization.bitsandbytes.functional import quantize_4bit

    def op(x, blocksize):
        packed, state = quantize_4bit(x, blocksize=blocksize, quant_type="fp4")
        return packed, state.absmax

    def reference(x, blocksize):
        levels = torch.tensor([0, 1 / 16, 8, 12, 4, 6, 2, 3], device=x.device) / 12  # in the order of their codes
        blocks = F.pad(x.float().flatten(), (0, -x.numel() % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(1)
        unit = (blocks / absmax[:, None]).view(-1, 2)[: x.numel() // 2]
        codes = (unit.abs()[..., None] - levels).abs().argmin(-1) + 8 * (unit < 0)
        return (codes[:, :1] * 16 + codes[:, 1:]).to(torch.uint8), absmax

    return op, (randn(128, 512), 64), {}, reference


def conch_voxelization():
    from conch.ops.vision.voxelization import VoxelizationParameter, generate_voxels

    def op(points, low, high, size, capacity):  # voxels and their points come in no fixed order, so both are sorted
        grid = VoxelizationParameter((low,) * 3, (high,) * 3, (size,) * 3, capacity)
        filled, *outputs = generate_voxels(points, grid)
        features, cells, counts = (output[: int(filled)] for output in outputs)
        order = ((cells[:, 0] * grid.grid_dim[1] + cells[:, 1]) * grid.grid_dim[2] + cells[:, 2]).argsort()
        return features[order].sort(1).values, cells[order, :3], counts[order]

    def reference(points, low, high, size, capacity):
        cell = ((points[:, :3] - low) / size).floor()
        inside = ((cell >= 0) & (cell < round((high - low) / size))).all(1)
        cells, voxel, counts = cell[inside].int().unique(dim=0, return_inverse=True, return_counts=True)
        slot = (voxel[:, None] == voxel).tril(-1).sum(1).clamp(max=capacity)  # one spare slot takes the overflow
        features = points.new_zeros(len(cells), capacity + 1, 4).index_put((voxel, slot), points[inside])
        return features[:, :capacity].float().sort(1).values, cells, counts.clamp(max=capacity).int()

    return op, (rand(1000, 4) * 10 - 5, -4.0, 4.0, 1.0, 16), {}, reference


def flashinfer_silu_and_mul():
    from flashinfer.triton.activation import silu_and_mul as op

    def reference(x):
        gate, up = x.float().chunk(2, -1)
        return (F.silu(gate) * up).to(x.dtype)

    return op, (randn(128, 2 * 2048),), {}, reference


def mamba_rotary_step():
    from mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step import apply_rotary_qk_inference_fwd as op

    def reference(q, k, angle_state, angle_proj, dt, bias_q, bias_k):
        angle = angle_state.float() + torch.pi * angle_proj.float().tanh() * dt.float()[..., None]
        turn = F.pad(angle, (0, q.shape[-1] // 2 - angle.shape[-1]))[:, None]  # the remaining pairs turn by 0
        cos, sin = turn.cos(), turn.sin()
        pairs = ((t.float() + bias.float()).unflatten(-1, (-1, 2)).unbind(-1) for t, bias in ((q, bias_q), (k, bias_k)))
        new_q, new_k = (torch.stack((x * cos - y * sin, x * sin + y * cos), -1).flatten(-2) for x, y in pairs)
        return new_q.to(q.dtype), new_k.to(k.dtype), angle.to(angle_state.dtype)

    angles = randn(2, 16, 32, dtype=FP32), randn(2, 16, 32, dtype=FP32), rand(2, 16)
    kwargs = {"bias_q": randn(4, 16, 128), "bias_k": randn(4, 16, 128)}
    return op, (randn(2, 4, 16, 128), randn(2, 4, 16, 128), *angles), kwargs, reference


def bnb_adam_8bit():
    from bitsandbytes.backends.triton.ops import optimizer_update_8bit_blockwise as update

    def op(g, p, m, v, m_code, v_code, m_max, v_max, *, beta1, beta2, eps, weight_decay, step, lr):
        update("adam", g, p, m, v, beta1, beta2, 0.0, 0.0, eps, step, lr, m_code, v_code, m_max, v_max, weight_decay)

    def advance(state, code, absmax, beta, new):  # decodes a moment, updates it and encodes it again, in blocks of 256
        block = torch.arange(state.numel(), device=state.device).view(state.shape) // 256
        moment = beta * code[state.long()] * absmax[block] + (1 - beta) * new
        absmax.copy_(F.pad(moment.flatten(), (0, -state.numel() % 256)).view(-1, 256).abs().amax(1))
        state.copy_(((moment / absmax[block])[..., None] - code).abs().argmin(-1))
        return moment

    def reference(g, p, m, v, m_code, v_code, m_max, v_max, *, beta1, beta2, eps, weight_decay, step, lr):
        mean = advance(m, m_code, m_max, beta1, g.float()) / (1 - beta1**step)
        square = advance(v, v_code, v_max, beta2, g.float().square()) / (1 - beta2**step)
        p.copy_(p.float() * (1 - lr * weight_decay) - lr * mean / (square.sqrt() + eps))

    def decades(first):  # the dynamic 8-bit codes: each decade has twice the values of the one below
        return torch.cat(
            [10.0 ** (i - 6) * (0.1 + 0.9 * (torch.arange(first << i) + 0.5) / (first << i)) for i in range(7)]
        )

    ends = torch.tensor([0.0, 1.0])
    codes = (
        torch.cat(parts).sort().values.to(DEVICE) for parts in ((-decades(1), decades(1), ends), (decades(2), ends))
    )
    m, v = randint(0, 256, 64, 512, dtype=torch.uint8), randint(128, 256, 64, 512, dtype=torch.uint8)
    args = randn(64, 512) / 10, randn(64, 512) / 10, m, v, *codes, 0.05 + rand(128) / 20, 1e-4 + rand(128) / 1e4
    return (
        op,
        args,
        {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01, "step": 10, "lr": 1e-2},
        reference,
    )


def optimi_radam():
    from optimi import radam as op

    def reference(
        params, grads, exp_avgs, exp_avg_sqs, *, lr, beta1, beta2, weight_decay, eps, step, decouple_wd, triton
    ):
        t, limit = step.add_(1).item(), 2 / (1 - beta2) - 1
        b1, b2 = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in (beta1, beta2))  # debiased betas
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        trust = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5 if rho > 5 else None
        for p, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs):
            grad = g.float() if decouple_wd else g.float() + weight_decay * p.float()
            m.copy_(b1 * m.float() + (1 - b1) * grad)
            v.copy_(b2 * v.float() + (1 - b2) * grad.square())
            update = trust * m.float() / (v.float().sqrt() + eps) if trust else m.float()
            p.copy_(p.float() * (1 - lr * weight_decay * decouple_wd) - lr * update)

    params, grads, means, roots = ([randn(*s, dtype=FP32) / 10 for s in ((256, 128), (256,))] for _ in range(4))
    kwargs = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-6, "decouple_wd": True}
    kwargs |= {"triton": True, "step": torch.tensor(19, dtype=torch.int32)}  # the optimiser keeps step on the CPU
    return op, (params, grads, means, [r * r + 1e-3 for r in roots]), kwargs, reference


def torch_adaptive_avg_pool2d():
    def reference(x, output_size):
        y = x.float()
        for dim, n in zip((-2, -1), output_size):
            spans = [(i * x.shape[dim] // n, -(-(i + 1) * x.shape[dim] // n)) for i in range(n)]  # they may overlap
            y = torch.cat([y.narrow(dim, start, end - start).mean(dim, keepdim=True) for start, end in spans], dim)
        return y.to(x.dtype)

    return F.adaptive_avg_pool2d, (randn(4, 32, 24, 24), (7, 7)), {}, reference


def torch_cummax():
    def reference(x, dim):
        rows, position = x.movedim(dim, -1), torch.arange(x.shape[dim], device=x.device)
        seen = rows[..., None, :].masked_fill(position > position[:, None], -torch.inf)
        record = (rows == seen.amax(-1)) | rows.isnan()
        indices = ((position * record)[..., None, :] * (position <= position[:, None])).amax(-1)  # the last of a tie
        return rows.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)

    return torch.cummax, (randn(4, 16, 128), -1), {}, reference


KERNELS = {
    "liger_grpo_loss": liger_grpo_loss,
    "liger_mhc_coeffs": liger_mhc_coeffs,
    "fla_triadic_gdn": fla_triadic_gdn,
    "fla_dynamic_conv": fla_dynamic_conv,
    "conch_quantize_fp4": conch_quantize_fp4,
    "conch_voxelization": conch_voxelization,
    "flashinfer_silu_and_mul": flashinfer_silu_and_mul,
    "mamba_rotary_step": mamba_rotary_step,
    "bnb_adam_8bit": bnb_adam_8bit,
    "optimi_radam": optimi_radam,
    "torch_adaptive_avg_pool2d": torch_adaptive_avg_pool2d,
    "torch_cummax": torch_cummax,
}
