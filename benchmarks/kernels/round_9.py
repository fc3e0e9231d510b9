"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import FP32, rand, randint, randn


def liger_mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    def op(x, gate, up, down):
        return LigerMLPFunction.apply(x, gate, up, down)

    def reference(x, gate, up, down):
        hidden = F.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)
        return (hidden @ down.float().T).to(x.dtype)

    return op, (randn(2, 128, 256), randn(512, 256) / 16, randn(512, 256) / 16, randn(256, 512) / 16), {}, reference


def liger_int8_int2_matmul():
    from liger_kernel.ops.experimental.mm_int8int2 import matmul as op

    def reference(x, packed):
        weight = torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)]).double() - 1
        return (x.double() @ weight).int()

    packed = sum(randint(0, 3, 256, 512, dtype=torch.uint8) << shift for shift in (0, 2, 4, 6))
    return op, (randint(-127, 128, 128, 1024, dtype=torch.int8), packed), {}, reference


def fla_recurrent_gated_delta_rule():
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as op

    def reference(q, k, v, g, beta, initial_state, output_final_state):
        queries, keys = (t.float().repeat_interleave(v.shape[2] // t.shape[2], 2)[..., None] for t in (q, k))
        state, out = initial_state.float(), torch.zeros_like(v)
        for t in range(q.shape[1]):
            state = state * g[:, t, :, None, None].float().exp()
            error = v[:, t].float() - (state * keys[:, t]).sum(-2)
            state = state + keys[:, t] * (beta[:, t, :, None].float() * error)[:, :, None]
            out[:, t] = (state * queries[:, t]).sum(-2) * q.shape[-1] ** -0.5
        return out, state if output_final_state else None

    qkv = randn(2, 32, 2, 64), F.normalize(randn(2, 32, 2, 64), dim=-1), randn(2, 32, 4, 64)
    gates = {"g": F.logsigmoid(2 + randn(2, 32, 4, dtype=FP32)), "beta": randn(2, 32, 4).sigmoid()}
    return op, qkv, gates | {"initial_state": randn(2, 4, 64, 64, dtype=FP32), "output_final_state": True}, reference


def fla_sinkhorn():
    from fla.ops.utils.sinkhorn import sinkhorn as op

    def reference(logits, num_iters):
        logits = logits.float()
        for _ in range(num_iters):
            logits = logits.log_softmax(-2).log_softmax(-1)
        return logits.exp()

    return op, (randn(2, 32, 4, 4),), {"num_iters": 20}, reference


def fla_rwkv7_k_update():
    from fla.ops.rwkv7.fused_k_update import fused_k_rwkv7 as op

    def reference(k, a, ka):
        return (k.float() * (1 + (a.float() - 1) * ka.float())).to(k.dtype)

    return op, (randn(2, 64, 512), randn(2, 64, 512).sigmoid(), randn(1, 1, 512)), {}, reference


def mlstm_parallel():
    from mlstm_kernels.torch.parallel.triton_limit_headdim import mlstm_parallel__limit_headdim as op

    def reference(q, k, v, i, f, eps):
        kept = F.logsigmoid(f.float()).cumsum(-1)
        gates = kept[..., None] - (kept - i.float())[..., None, :]
        gates = gates.masked_fill(torch.ones_like(gates, dtype=torch.bool).triu(1), -torch.inf)
        top = gates.detach().amax(-1, keepdim=True)
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5 * (gates - top).exp()
        norm = scores.detach().sum(-1, keepdim=True).abs().maximum((-top).exp())  # a constant to the library's backward
        return (scores / (norm + eps) @ v.float()).to(q.dtype)

    qkv = (randn(2, 2, 256, 64) for _ in range(3))
    return op, (*qkv, randn(2, 2, 256), 3 + randn(2, 2, 256)), {"eps": 1e-6}, reference


def mamba_chunk_state():
    from mamba_ssm.ops.triton.ssd_chunk_state import chunk_state as op

    def reference(B, x, dt, dA_cumsum):
        padding = 0, 0, 0, 0, 0, dt.shape[2] * dt.shape[3] - x.shape[1]
        B = B.repeat_interleave(x.shape[2] // B.shape[2], 2)
        B, x = (F.pad(t.float(), padding).unflatten(1, dt.shape[2:]) for t in (B, x))
        share = (dA_cumsum[..., -1:].float() - dA_cumsum.float()).exp() * dt.float()
        return torch.einsum("bcthp,bcthn->bchpn", x * share.permute(0, 2, 3, 1)[..., None], B)

    dt = F.softplus(randn(2, 4, 4, 64, dtype=FP32) - 4)
    return op, (randn(2, 256, 2, 64), randn(2, 256, 4, 64), dt, (-(1 + rand(4, 1, 1)) * dt).cumsum(-1)), {}, reference


def bnb_rmsprop_32bit():
    from bitsandbytes.backends.triton.ops import optimizer_update_32bit as update

    def op(g, p, v, alpha, eps, weight_decay, lr):
        update("rmsprop", g, p, v, None, None, 0.0, 0.0, alpha, 0.0, 0.0, 0.0, eps, weight_decay, 10, lr, 1.0)

    def reference(g, p, v, alpha, eps, weight_decay, lr):
        g = g.float() + weight_decay * p.float()
        v.copy_(alpha * v + (1 - alpha) * g.square())
        p.copy_(p.float() - lr * g / (v.sqrt() + eps))

    args = randn(256, 512) / 10, randn(256, 512) / 10, 1e-3 + 1e-2 * rand(256, 512)
    return op, args, {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0.01, "lr": 1e-2}, reference


def optimi_lion():
    from optimi.lion import lion

    def op(p, g, mean, lr, beta1, beta2, weight_decay):
        lion([p], [g], [mean], lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay, triton=True)

    def reference(p, g, mean, lr, beta1, beta2, weight_decay):
        direction = mean.float().lerp(g.float(), 1 - beta1).sign()
        p.copy_(p.float() * (1 - lr * weight_decay) - lr * direction)
        mean.copy_(mean.float().lerp(g.float(), 1 - beta2))

    args = tuple(randn(256, 512, dtype=FP32) / scale for scale in (10, 10, 50))
    return op, args, {"lr": 1e-3, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1}, reference


def ta_lfilter():
    from torchaudio.functional import lfilter as op

    def reference(waveform, a, b):
        inputs = F.pad(waveform, (len(b) - 1, 0)).unfold(-1, len(b), 1)
        past, out = waveform.new_zeros(*waveform.shape[:-1], len(a) - 1), []
        for drive in (inputs * b.flip(0)).sum(-1).unbind(-1):
            out.append((drive - (past * a[1:]).sum(-1)) / a[0])
            past = torch.cat((out[-1][..., None], past), -1)[..., :-1]
        return torch.stack(out, -1).clamp(-1, 1)

    waveform = rand(4, 2, 256) - 0.5
    a, b = waveform.new_tensor([1.0, -0.9428, 0.3333]), waveform.new_tensor([0.0976, 0.1953, 0.0976])  # a low pass
    return op, (waveform, a, b), {}, reference


def tv_ps_roi_align():
    from torchvision.ops import ps_roi_align as op

    def reference(x, boxes, output_size, spatial_scale, sampling_ratio):
        count, corners = output_size * sampling_ratio, boxes[:, 1:, None].detach() * spatial_scale - 0.5
        steps = (torch.arange(count, device=x.device, dtype=x.dtype) + 0.5) / count
        weights = []
        for axis, size in enumerate((x.shape[3], x.shape[2])):
            at = (corners[:, axis] + steps * (corners[:, axis + 2] - corners[:, axis]))[..., None]
            tent = (1 - (at.clamp(0, size - 1) - torch.arange(size, device=x.device)).abs()).clamp(min=0)
            weights.append((tent * ((at >= -1) & (at <= size))).unflatten(1, (output_size, -1)).mean(2))
        maps = x[boxes[:, 0].long()].unflatten(1, (-1, output_size, output_size))
        return torch.einsum("kcijhw,kjw,kih->kcij", maps, *weights)

    corner = 60 * rand(16, 2)
    boxes = torch.cat((randint(0, 2, 16, 1).float(), corner, corner + 8 + 28 * rand(16, 2)), 1)
    kwargs = {"output_size": 5, "spatial_scale": 0.25, "sampling_ratio": 2}
    return op, (randn(2, 100, 24, 24, dtype=FP32), boxes), kwargs, reference


def torch_cdist():
    def reference(a, b, p):
        return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)

    return torch.cdist, (randn(2, 96, 64, dtype=FP32), randn(2, 128, 64, dtype=FP32)), {"p": 2.0}, reference


KERNELS = {
    "liger_mlp": liger_mlp,
    "liger_int8_int2_matmul": liger_int8_int2_matmul,
    "fla_recurrent_gated_delta_rule": fla_recurrent_gated_delta_rule,
    "fla_sinkhorn": fla_sinkhorn,
    "fla_rwkv7_k_update": fla_rwkv7_k_update,
    "mlstm_parallel": mlstm_parallel,
    "mamba_chunk_state": mamba_chunk_state,
    "bnb_rmsprop_32bit": bnb_rmsprop_32bit,
    "optimi_lion": optimi_lion,
    "ta_lfilter": ta_lfilter,
    "tv_ps_roi_align": tv_ps_roi_align,
    "torch_cdist": torch_cdist,
}
