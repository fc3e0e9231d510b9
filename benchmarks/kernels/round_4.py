"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import FP32, rand, randint, randn


def liger_mhc_post_res():
    from liger_kernel.transformers.functional import liger_mhc_post_res as op

    def reference(x, f_out, h_post, h_res):
        mixed = (h_res.float()[..., None] * x.float()[..., None, :, :]).sum(-2)
        return (mixed + h_post.float()[..., None] * f_out.float()[..., None, :]).to(x.dtype)

    args = randn(2, 32, 4, 256), randn(2, 32, 256), 2 * rand(2, 32, 4), randn(2, 32, 4, 4, dtype=FP32).softmax(-1)
    return op, args, {}, reference


def liger_linear_kl_div():
    from liger_kernel.transformers.functional import liger_fused_linear_kl_div as op

    def reference(x, weight, target, temperature=1.0):
        log_student = (x.float() @ weight.float().T / temperature).log_softmax(-1)
        teacher = target.detach().float()
        return (teacher * (teacher.clamp(min=1e-10).log() - log_student)).sum() / len(x)

    args = randn(128, 256), randn(2048, 256) / 16, randn(128, 2048).softmax(-1)
    return op, args, {"temperature": 2.0}, reference


def fla_stickbreaking_attn():
    from fla.ops.stickbreaking_attn import parallel_stickbreaking_attn as op

    def reference(q, k, v):
        keys, values = (x.float().repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * q.shape[-1] ** -0.5
        left = F.logsigmoid(-scores).tril(-1)  # the log of what each earlier key leaves of the stick
        later = F.pad(left, (0, 1))[..., 1:].flip(-1).cumsum(-1).flip(-1)
        output = torch.einsum("bhqk,bkhd->bqhd", (F.logsigmoid(scores) + later).exp().tril(-1), values)
        return output.to(q.dtype), left.sum(-1).exp().mT.to(q.dtype)

    return op, tuple(randn(2, 128, 2, 64) for _ in range(3)), {}, reference


def mlstm_siging_chunkwise():
    from mlstm_kernels.torch.chunkwise.triton_xl_chunk_siging import mlstm_siging_chunkwise__xl_chunk as op

    def reference(q, k, v, i, f, normalize):  # only normalize=False: otherwise backward holds the normaliser fixed
        forget = F.logsigmoid(f.float())[..., None].expand(*f.shape, f.shape[-1]).tril(-1).cumsum(-2)
        gate = (forget + F.logsigmoid(i.float())[..., None, :]).exp().tril()
        return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5 * gate) @ v.float()).to(q.dtype)

    qkv = randn(2, 2, 256, 64), randn(2, 2, 256, 64), randn(2, 2, 256, 128)
    return op, (*qkv, randn(2, 2, 256), 3 + randn(2, 2, 256)), {"normalize": False}, reference


def conch_bev_pool():
    from conch.ops.vision.bev_pool import bev_pool as op

    def reference(features, coordinates, starts, lengths, batch, depth, height, width):
        output = features.new_zeros(batch, depth, height, width, features.shape[1])
        for start, length, (x, y, z, b) in zip(starts.tolist(), lengths.tolist(), coordinates[starts].tolist()):
            output[b, z, x, y] = features[start : start + length].float().sum(0)
        return output

    cells = randint(0, 2 * 2 * 8 * 8, 1000).sort().values  # points sorted by cell, with one interval for each cell
    coordinates = torch.stack((cells // 8 % 8, cells % 8, cells // 64 % 2, cells // 128), 1).int()
    lengths = cells.unique_consecutive(return_counts=True)[1].int()
    starts = (lengths.cumsum(0) - lengths).int()
    return op, (randn(1000, 64, dtype=FP32), coordinates, starts, lengths, 2, 2, 8, 8), {}, reference


def bnb_quantize_nf4():
    from bitsandbytes.backends.triton.ops import quantize_4bit as op

    def reference(x, blocksize, quant_type, quant_storage):
        levels = torch.tensor(
            [-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
             0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0], device=x.device
        )  # fmt: skip
        blocks = F.pad(x.float().flatten(), (0, -x.numel() % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(1)
        codes = ((blocks / absmax[:, None]).view(-1, 2, 1) - levels).abs().argmin(-1)[: (x.numel() + 1) // 2]
        return (codes[:, :1] * 16 + codes[:, 1:]).to(torch.uint8), absmax

    return op, (randn(128, 512), 64, "nf4", torch.uint8), {}, reference


def mamba_angle_dt():
    from mamba_ssm.ops.triton.mamba3.angle_dt import angle_dt_fwd as op

    def reference(angle, dt, init_state):
        turns = angle.float().tanh() * torch.pi * dt.float().mT[..., None]
        return ((init_state.float()[:, None] + turns.cumsum(1)) % (2 * torch.pi)).to(angle.dtype)

    start = 3 + rand(2, 4, 32) / 4  # keeps the example away from the jump at 0 and 2 pi
    return op, (randn(2, 128, 4, 32, dtype=FP32), 0.001 + rand(2, 4, 128) / 40, start), {}, reference


def optimi_sgd():
    from optimi import sgd as op

    def reference(params, grads, exp_avgs, *, lr, momentum, weight_decay, dampening, decouple_wd, triton):
        for p, g, m in zip(params, grads, exp_avgs):
            gradient = g.float() if decouple_wd else g.float() + weight_decay * p.float()
            velocity = momentum * m.float() + (1 - momentum if dampening else 1) * gradient
            p.copy_(p.float() * (1 - lr * weight_decay if decouple_wd else 1) - lr * velocity)
            if momentum:
                m.copy_(velocity)

    args = tuple([randn(*s, dtype=FP32) / 10 for s in ((256, 128), (256,))] for _ in range(3))
    kwargs = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "dampening": False, "decouple_wd": True, "triton": True}
    return op, args, kwargs, reference


def torch_weight_norm():
    def reference(v, g, dim):
        others = [d for d in range(v.ndim) if d != dim]
        return (v.float() * g.float() / v.float().square().sum(others, keepdim=True).sqrt()).to(v.dtype)

    return torch._weight_norm, (randn(128, 64, 3), 1 + randn(128, 1, 1) / 10, 0), {}, reference


def torch_baddbmm():
    def reference(bias, a, b, beta=1, alpha=1):
        product = alpha * (a.float() @ b.float())
        return (product + beta * bias.float() if beta else product).to(a.dtype)

    return torch.baddbmm, (randn(8, 1, 128), randn(8, 128, 64), randn(8, 64, 128)), {"alpha": 0.125}, reference


def torch_logcumsumexp():
    def reference(x, dim):
        rows = x.float().movedim(dim, -1)
        later = torch.ones(rows.shape[-1], rows.shape[-1], dtype=torch.bool, device=x.device).triu(1)
        return rows[..., None, :].masked_fill(later, -torch.inf).logsumexp(-1).movedim(-1, dim).to(x.dtype)

    return torch.logcumsumexp, (randn(4, 16, 128, dtype=FP32), -1), {}, reference


def torch_max_pool2d():
    def reference(x, kernel_size, stride, padding):
        padded = F.pad(x, (padding,) * 4, value=-torch.inf)
        windows = padded.unfold(-2, kernel_size, stride).unfold(-2, kernel_size, stride).flatten(-2)
        return windows.gather(-1, windows.argmax(-1, keepdim=True))[..., 0]  # a tie goes to the first

    return F.max_pool2d, (randn(4, 32, 28, 28),), {"kernel_size": 3, "stride": 2, "padding": 1}, reference


KERNELS = {
    "liger_mhc_post_res": liger_mhc_post_res,
    "liger_linear_kl_div": liger_linear_kl_div,
    "fla_stickbreaking_attn": fla_stickbreaking_attn,
    "mlstm_siging_chunkwise": mlstm_siging_chunkwise,
    "conch_bev_pool": conch_bev_pool,
    "bnb_quantize_nf4": bnb_quantize_nf4,
    "mamba_angle_dt": mamba_angle_dt,
    "optimi_sgd": optimi_sgd,
    "torch_weight_norm": torch_weight_norm,
    "torch_baddbmm": torch_baddbmm,
    "torch_logcumsumexp": torch_logcumsumexp,
    "torch_max_pool2d": torch_max_pool2d,
}
