"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import math

import torch
import torch.nn.functional as F
from tensors import DEVICE, FP32, rand, randint, randn, unit_rms


def liger_ce_tvd():
    from liger_kernel.ops import LigerFusedCETVDFunction

    def reference(student, teacher, labels):
        distance = (student.float().softmax(-1) - teacher.detach().float().softmax(-1)).abs().sum(-1) / 2
        return F.cross_entropy(student.float(), labels, reduction="none"), torch.where(labels == -100, 0, distance)

    labels = randint(0, 4096, 128)
    labels[::8] = -100
    return LigerFusedCETVDFunction.apply, (randn(128, 4096), randn(128, 4096), labels), {}, reference


def liger_score_centering():
    from liger_kernel.transformers.functional import liger_fused_linear_score_centering as op

    def reference(x, head, tokens, mask, advantages, token_log_q, top_ids, top_log_q):
        def mean(values):
            return values[mask.bool()].sum() / mask.bool().sum().clamp(min=1)

        log_p = F.linear(x, head).float().log_softmax(-1)
        top_log_p, top_log_q = log_p.gather(-1, top_ids), top_log_q.detach().float()
        with torch.no_grad():  # outside its top tokens, the sampler is taken to be a multiple of the model
            p, q = top_log_p.exp(), top_log_q.exp()
            ratio = (1 - q.sum(-1)).clamp(min=0) / (1 - p.sum(-1)).clamp(min=1e-6)
            entropy = -(log_p.exp() * log_p).sum(-1)
            kl = (q * (top_log_q - top_log_p)).sum(-1) + (1 - q.sum(-1)) * ratio.clamp(min=1e-9).log()
        expected = ((q - ratio[..., None] * p) * top_log_p).sum(-1) - ratio * entropy
        score = log_p.gather(-1, tokens[..., None])[..., 0] - expected
        loss = mean(-advantages.detach().float()[:, None] * score)
        return loss, {"entropy": mean(entropy), "kl_head": mean(kl), "frac_masked": loss.new_zeros(())}

    x, head = randn(4, 32, 256), randn(1024, 256) / 8
    log_q = (x.float() @ head.float().T + randn(4, 32, 1024, dtype=FP32) / 4).log_softmax(-1)  # a stale sampler
    tokens, top = log_q.exp().flatten(0, 1).multinomial(1).view(4, 32, 1), log_q.topk(16)
    mask = (torch.arange(32, device=DEVICE) < randint(16, 33, 4, 1)).long()
    sampler = log_q.gather(-1, tokens)[..., 0], top.indices, top.values
    return op, (x, head, tokens[..., 0], mask, randn(4, dtype=FP32), *sampler), {}, reference


def fla_recurrent_rwkv6():
    from fla.ops.rwkv6 import fused_recurrent_rwkv6 as op

    def reference(r, k, v, w, u, output_final_state):
        state, outputs = 0, []
        for r_t, k_t, v_t, w_t in zip(*(t.float().unbind(1) for t in (r, k, v, w))):
            new = k_t[..., None] * v_t[..., None, :]
            outputs.append((r_t[..., None] * (state + u.float()[..., None] * new)).sum(-2))
            state = w_t.exp()[..., None] * state + new
        return (torch.stack(outputs, 1) * k.shape[-1] ** -0.5).to(v.dtype), state if output_final_state else None

    r, k, v, w = (randn(2, 64, 4, 64) for _ in range(4))
    return op, (r, k, v, F.logsigmoid(w), randn(4, 64)), {"output_final_state": True}, reference


def fla_bit_linear():
    from fla.modules.fused_bitlinear import bit_linear as op

    def quantised(t, scale, top):  # the gradient passes straight through
        return ((t * scale).round().clamp(-top, top) / scale).detach() + (t - t.detach())

    def reference(x, weight, norm_weight):
        h = unit_rms(x.float(), 1e-8) * norm_weight.float()
        h = quantised(h, 127 / h.abs().amax(-1, keepdim=True).clamp(min=1e-5), 127)
        return F.linear(h.to(x.dtype), quantised(weight, weight.abs().mean().clamp(min=1e-5).reciprocal(), 1))

    return op, (randn(2, 64, 512), randn(256, 512) / 16), {"norm_weight": 1 + randn(512, dtype=FP32) / 10}, reference


def fla_recurrent_cyfa():
    from fla.ops.cyfa import fused_recurrent_cyfa as op

    def reference(q, k, v, g, delta, beta, readout, q_weight, k_weight, q_norm_eps, k_norm_eps):
        queries = unit_rms(q.float(), q_norm_eps) * q_weight.float() * q.shape[-1] ** -0.5
        pairs = torch.cat((unit_rms(k.float(), k_norm_eps) * k_weight.float(), v.float()), -1)
        slots, spectrum, outputs = readout.shape[-1], 0, []
        angles = 2 * math.pi * torch.fft.rfftfreq(slots, device=q.device, dtype=pairs.dtype)
        for t in range(q.shape[1]):  # a ring of slots decays, turns by delta, and takes the new pair in slot 0
            turn = (g[:, t, :, None].float() - 1j * delta[:, t, :, None].float() * angles).exp()
            spectrum = turn[..., None] * spectrum + (beta[:, t, :, None].float() * pairs[:, t])[:, :, None]
            ring = readout.float() @ torch.fft.irfft(spectrum, slots, dim=2)
            keys, values = ring.split((k.shape[-1], v.shape[-1]), -1)
            outputs.append(((keys @ queries[:, t, :, :, None]).softmax(2) * values).sum(2))
        return torch.stack(outputs, 1).to(v.dtype), None

    qkv = (randn(2, 64, 4, 64) for _ in range(3))
    gates = F.logsigmoid(3 + randn(2, 64, 4, dtype=FP32)), rand(2, 64, 4), randn(2, 64, 4).sigmoid()
    readout = torch.eye(31, device=DEVICE) + randn(4, 31, 31, dtype=FP32) / 20
    args = *qkv, *gates, readout, 1 + randn(64) / 10, 1 + randn(64) / 10
    return op, args, {"q_norm_eps": 1e-6, "k_norm_eps": 1e-6}, reference


def conch_nms():
    from conch.ops.vision.nms import nms as op

    def reference(boxes, scores, iou_threshold):
        low, high = boxes[:, :2], boxes[:, 2:]
        areas = (high - low).prod(-1)
        shared = (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0).prod(-1)
        overlaps = (shared / (areas[:, None] + areas - shared) > iou_threshold).cpu()
        kept = []
        for index in scores.argsort(descending=True, stable=True).tolist():
            if not overlaps[index, kept].any():
                kept.append(index)
        return torch.tensor(kept, dtype=torch.int64, device=boxes.device)

    corners = 100 * rand(200, 2)
    return op, (torch.cat((corners, corners + 10 + 40 * rand(200, 2)), 1), rand(200), 0.5), {}, reference


def mamba_chunk_cumsum():
    from mamba_ssm.ops.triton.ssd_chunk_state import _chunk_cumsum_fwd as op

    def reference(dt, A, chunk_size, dt_bias, dt_softplus):
        dt = dt.float() + dt_bias.float()
        dt = F.softplus(dt) if dt_softplus else dt.clamp(min=0)
        dt = F.pad(dt.mT, (0, -dt.shape[1] % chunk_size)).unflatten(-1, (-1, chunk_size))
        return (dt * A.float()[:, None, None]).cumsum(-1), dt

    kwargs = {"dt_bias": -2 - 4 * rand(24), "dt_softplus": True}
    return op, (randn(2, 512, 24), -1 - 15 * rand(24), 256), kwargs, reference


def mlstm_limit_chunk():
    from mlstm_kernels.torch.chunkwise.triton_limit_chunk import mlstm_chunkwise__limit_chunk as op

    def reference(q, k, v, i, f):
        forget = F.logsigmoid(f.float())[..., None].expand(*f.shape, f.shape[-1]).tril(-1).cumsum(-2)
        future = torch.ones(forget.shape[-2:], dtype=torch.bool, device=f.device).triu(1)
        log_gate = (forget + i.float()[..., None, :]).masked_fill(future, -torch.inf)
        top = log_gate.amax(-1, keepdim=True).detach()
        weights = q.float() @ k.float().mT * q.shape[-1] ** -0.5 * (log_gate - top).exp()
        norm = torch.maximum(weights.sum(-1, keepdim=True).abs(), (-top).exp()).detach()  # fixed in backward, by design
        return (weights / (norm + 1e-6) @ v.float()).to(q.dtype)

    qkv = (randn(2, 2, 256, 64) for _ in range(3))
    return op, (*qkv, randn(2, 2, 256), 3 + randn(2, 2, 256)), {}, reference


def accelerated_scan_complex():
    from accelerated_scan.complex import scan as op

    def reference(forget, inputs):
        state, states = 0, []
        for a, b in zip(forget.unbind(-1), inputs.unbind(-1)):
            state = a * state + b
            states.append(state)
        return torch.stack(states, -1)

    forget = torch.polar(0.9 + rand(2, 32, 128) / 10, math.pi * rand(2, 32, 128))
    return op, (forget, torch.view_as_complex(randn(2, 32, 128, 2, dtype=FP32))), {}, reference


def optimi_ranger():
    from optimi import ranger as op

    def reference(params, grads, means, squares, slow, *, lr, beta1, beta2, weight_decay, eps, k, alpha, step, **flags):
        t, limit = step.add_(1).item(), 2 / (1 - beta2) - 1
        rate1, rate2 = ((1 - beta) / (1 - beta**t) for beta in (beta1, beta2))  # debiased
        span = limit - 2 * t * beta2**t / (1 - beta2**t)
        trust = (span - 4) * (span - 2) / span * limit / (limit - 4) / (limit - 2)
        for p, grad, mean, square, anchor in zip(params, grads, means, squares, slow):
            decay = weight_decay * p.float()
            g, new = (grad.float(), p - lr * decay) if flags["decouple_wd"] else (grad + decay, p.float())
            m, v = (1 - rate1) * mean.float() + rate1 * g, (1 - rate2) * square.float() + rate2 * g * g
            new = new - lr * (math.sqrt(trust) * m / (v.sqrt() + eps) if span > 5 else m)
            if t % k == 0:
                new = anchor.copy_(anchor + alpha * (new - anchor))
            for state, value in ((p, new), (mean, m), (square, v)):
                state.copy_(value)

    params, grads, means, roots, drift = ([randn(*s, dtype=FP32) / 10 for s in ((256, 128), (256,))] for _ in range(5))
    slow = [p + d / 10 for p, d in zip(params, drift)]
    kwargs = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-6, "k": 6, "alpha": 0.5}
    kwargs |= {"decouple_wd": True, "triton": True}
    kwargs["step"] = torch.tensor(11, dtype=torch.int32)  # the optimiser keeps step on the CPU
    return op, (params, grads, means, [r * r + 1e-3 for r in roots], slow), kwargs, reference


def tv_roi_pool():
    from torchvision.ops import roi_pool as op

    def reference(x, rois, output_size, spatial_scale):
        pooled, corners = [], rois[:, 1:].detach() * spatial_scale
        corners = (corners + corners.sign() / 2).long()  # halves round away from 0
        for image, (left, top, right, bottom) in zip(rois[:, 0].long().tolist(), corners.tolist()):
            crop = x[image]
            for first, last in ((top, bottom), (left, right)):  # crops the height, then swaps it with the width
                at = torch.arange(first, max(first, last) + 1, device=x.device)
                inside = at.clamp(0, crop.shape[1] - 1)
                crop = crop[:, inside].masked_fill((at != inside)[:, None], -torch.inf).mT
            pooled.append(F.adaptive_max_pool2d(crop, output_size))
        pooled = torch.stack(pooled)
        return pooled.masked_fill(pooled == -torch.inf, 0)  # a bin outside the image gives 0

    corners = 256 * rand(16, 2)
    rois = torch.cat((randint(0, 2, 16, 1).float(), corners, corners + 32 + 200 * rand(16, 2)), 1)
    return op, (randn(2, 16, 32, 32, dtype=FP32), rois), {"output_size": 7, "spatial_scale": 1 / 16}, reference


def torch_avg_pool3d():
    def reference(x, kernel_size, stride, padding):
        y = F.pad(x.float(), (padding,) * 6)
        for dim in (-3, -2, -1):
            y = y.unfold(dim, kernel_size, stride).mean(-1)
        return y.to(x.dtype)

    return F.avg_pool3d, (randn(2, 16, 8, 28, 28),), {"kernel_size": 3, "stride": 2, "padding": 1}, reference


KERNELS = {
    "liger_ce_tvd": liger_ce_tvd,
    "liger_score_centering": liger_score_centering,
    "fla_recurrent_rwkv6": fla_recurrent_rwkv6,
    "fla_bit_linear": fla_bit_linear,
    "fla_recurrent_cyfa": fla_recurrent_cyfa,
    "conch_nms": conch_nms,
    "mamba_chunk_cumsum": mamba_chunk_cumsum,
    "mlstm_limit_chunk": mlstm_limit_chunk,
    "accelerated_scan_complex": accelerated_scan_complex,
    "optimi_ranger": optimi_ranger,
    "tv_roi_pool": tv_roi_pool,
    "torch_avg_pool3d": torch_avg_pool3d,
}
