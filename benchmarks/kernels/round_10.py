"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import FP32, ints, rand, randint, randn


def liger_gate_up_swiglu():
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    def op(y):
        return LigerFusedGateUpSiLUMulFunction.apply(y)

    def reference(y):
        gate, up = y.float().chunk(2, -1)
        return (F.silu(gate) * up).to(y.dtype)

    return op, (randn(128, 1024),), {}, reference


def liger_strided_rope():
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    def op(q, k, cos, sin):
        return LigerStridedRopeFunction.apply(q, k, cos, sin)

    def reference(q, k, cos, sin):
        cos, sin = (t.detach().float()[:, None, None, : q.shape[-1] // 2] for t in (cos, sin))
        half, out = cos.shape[-1], []
        for x in (q, k):
            a, b, rest = x.float().tensor_split((half, 2 * half), -1)
            out.append(torch.cat((a * cos - b * sin, b * cos + a * sin, rest), -1).to(x.dtype))
        return tuple(out)

    q, k = randn(48, 2, 8, 64), randn(48, 2, 2, 64)
    angles = torch.arange(48, device=q.device)[:, None] * 1e4 ** -(torch.arange(32, device=q.device) / 32)
    return op, (q, k, angles.cos(), angles.sin()), {}, reference


def fla_grpo_loss():
    from fla.modules.grpo import fused_grpo_loss as op

    def reference(logits, ref_logp, input_ids, advantages, beta, completion_mask):
        tokens = input_ids[:, 1 - logits.shape[1] :, None].long()
        logp = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens)[..., 0]
        gap = ref_logp.detach().float() - logp
        loss = beta * (gap.expm1() - gap) - (logp - logp.detach()).exp() * advantages.detach().float()[:, None]
        return loss.where(completion_mask != 0, 0)

    logits, ids = randn(4, 33, 2000), randint(0, 2000, 4, 40)
    ref_logp = (logits.float() + randn(4, 33, 2000) / 2)[:, :-1].log_softmax(-1).gather(-1, ids[:, 8:, None])[..., 0]
    mask = (torch.arange(32, device=ids.device) < ints(32, 20, 27, 16)[:, None]).int()
    return op, (logits, ref_logp, ids, randn(4, dtype=FP32)), {"beta": 0.04, "completion_mask": mask}, reference


def fla_solve_tril():
    from fla.ops.utils.solve_tril import solve_tril as op

    def reference(A):
        length, size = A.shape[1], A.shape[3]
        blocks = F.pad(A.float().transpose(1, 2), (0, 0, 0, -length % size)).unflatten(2, (-1, size))
        eye = torch.eye(size, device=A.device, dtype=blocks.dtype)
        inverse = torch.linalg.solve_triangular(eye + blocks.tril(-1), eye, upper=False)
        return inverse.flatten(2, 3)[:, :, :length].transpose(1, 2).contiguous()

    keys = F.normalize(randn(2, 4, 2, 64, 64, dtype=FP32), dim=-1)
    return op, ((keys @ keys.mT).tril(-1).flatten(2, 3).transpose(1, 2).contiguous(),), {}, reference


def fla_logsumexp():
    from fla.ops.utils.logsumexp import logsumexp_fwd as op

    def reference(x, scale):
        return (x.float() * scale).logsumexp(-1)

    return op, (randn(2, 64, 2000),), {"scale": 0.5}, reference


def mlstm_lightning_attn():
    from mlstm_kernels.baselines.lightning_attention.lightning_attn2 import lightning_attn2

    def op(q, k, v, slopes):
        return lightning_attn2(q, k, v, slopes)

    def reference(q, k, v, slopes):
        at = torch.arange(q.shape[2], device=q.device)
        decay = (-slopes.detach().float() * (at[:, None] - at).clamp(min=0)).exp()
        return ((q.float() @ k.float().mT * decay).tril() @ v.float()).to(q.dtype)

    q, k, v = (randn(2, 4, 256, 64) / 10 for _ in range(3))
    return op, (q, k, v, 0.25 ** ints(1, 2, 3, 4, dtype=FP32).view(4, 1, 1)), {}, reference


def cce_indexed_dot():
    from cut_cross_entropy.indexed_dot import indexed_neg_dot_forward_kernel as op

    def reference(e, c, inds):
        return -(e.float() * c[inds].float()).sum(-1).to(e.dtype)

    return op, (randn(256, 768) / 768**0.5, randn(1024, 768), randint(0, 1024, 256)), {}, reference


def bnb_gemv_4bit():
    from bitsandbytes.backends.triton.ops import gemv_4bit

    def op(x, packed, absmax, code, blocksize):
        return gemv_4bit(x, packed, (2 * packed.numel() // x.shape[-1], x.shape[-1]), absmax, code, blocksize)

    def reference(x, packed, absmax, code, blocksize):
        levels = code[torch.stack((packed >> 4, packed & 15), -1).flatten().long()]
        weight = (levels * absmax.repeat_interleave(blocksize)[: len(levels)]).detach()
        return F.linear(x, weight.view(-1, x.shape[-1]).to(x.dtype))

    sizes = ints(0, 0.0625, 8, 12, 4, 6, 2, 3, dtype=FP32) / 12  # the FP4 code
    packed, absmax = randint(0, 256, 256 * 512 // 2, 1, dtype=torch.uint8), 0.08 + 0.06 * rand(256 * 512 // 64)
    return op, (randn(1, 1, 512), packed, absmax, torch.cat((sizes, -sizes))), {"blocksize": 64}, reference


def mamba_chunk_state_varlen():
    from mamba_ssm.ops.triton.ssd_chunk_state import chunk_state_varlen as op

    def reference(B, x, dt, dA_cumsum, cu_seqlens, chunk_states):
        size, at, last = dt.shape[2], torch.arange(len(x), device=x.device), cu_seqlens[1:].long() - 1
        dt, decay = (t.float().flatten(1)[:, : len(x)].T for t in (dt, dA_cumsum))
        first = (last // size * size).maximum(cu_seqlens[:-1])
        outside = (at < first[:, None]) | (at > last[:, None])
        share = (decay[last, None] - decay).masked_fill(outside[..., None], -torch.inf).exp() * dt
        B = B.float().repeat_interleave(x.shape[1] // B.shape[1], 1)
        carried = decay[last, :, None, None].exp() * chunk_states[last // size].float()
        carried = carried.where((cu_seqlens[:-1] < first).view(-1, 1, 1, 1), 0)
        return (carried + torch.einsum("bthp,thn->bhpn", share[..., None] * x.float(), B)).to(chunk_states.dtype)

    dt = F.softplus(randn(4, 4, 64, dtype=FP32) - 4)
    steps = dt, (-(1 + rand(4, 1, 1)) * dt).cumsum(-1)
    args = randn(256, 2, 64), randn(256, 4, 64), *steps, ints(0, 37, 150, 171, 256), randn(4, 4, 64, 64) / 4
    return op, args, {}, reference


def torch_scatter_reduce():
    def op(x, index, source):
        return torch.scatter_reduce(x, 0, index, source, "mean")

    def reference(x, index, source):
        columns = torch.arange(index.shape[1], device=x.device).expand_as(index)
        values = source[: index.shape[0], : index.shape[1]].float()
        total = x.float().index_put((index, columns), values, accumulate=True)
        count = torch.ones_like(total).index_put((index, columns), torch.ones_like(values), accumulate=True)
        return (total / count).to(x.dtype)

    return op, (randn(64, 128, dtype=FP32), randint(0, 64, 512, 128), randn(512, 128, dtype=FP32)), {}, reference


def torch_fold():
    def reference(patches, output_size, kernel_size, padding, stride):
        taps = kernel_size**2
        place = torch.eye(taps, device=patches.device).view(taps, 1, kernel_size, kernel_size)
        (rows, low), (columns, right) = (divmod(size + 2 * padding - kernel_size, stride) for size in output_size)
        maps = patches.double().reshape(-1, taps, rows + 1, columns + 1)
        out = F.conv_transpose2d(maps, place.double(), None, stride, padding, (low, right))
        return out.reshape(*patches.shape[:-2], patches.shape[-2] // taps, *output_size).to(patches.dtype)

    kwargs = {"output_size": (32, 24), "kernel_size": 3, "padding": 1, "stride": 2}
    return F.fold, (randn(2, 16 * 9, 16 * 12),), kwargs, reference


def torch_multi_margin_loss():
    def reference(x, target, p, margin, weight, reduction):
        hinges = (margin - x.float().gather(1, target[:, None]) + x.float()).relu() ** p
        loss = hinges.scatter(1, target[:, None], 0).mean(1) * weight.detach().float()[target]
        return (loss if reduction == "none" else getattr(loss, reduction)()).to(x.dtype)

    kwargs = {"p": 2, "margin": 1.0, "weight": 0.5 + rand(200), "reduction": "mean"}
    return F.multi_margin_loss, (randn(128, 200, dtype=FP32), randint(0, 200, 128)), kwargs, reference


KERNELS = {
    "liger_gate_up_swiglu": liger_gate_up_swiglu,
    "liger_strided_rope": liger_strided_rope,
    "fla_grpo_loss": fla_grpo_loss,
    "fla_solve_tril": fla_solve_tril,
    "fla_logsumexp": fla_logsumexp,
    "mlstm_lightning_attn": mlstm_lightning_attn,
    "cce_indexed_dot": cce_indexed_dot,
    "bnb_gemv_4bit": bnb_gemv_4bit,
    "mamba_chunk_state_varlen": mamba_chunk_state_varlen,
    "torch_scatter_reduce": torch_scatter_reduce,
    "torch_fold": torch_fold,
    "torch_multi_margin_loss": torch_multi_margin_loss,
}
