"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import FP32, ints, rand, randint, randn


def liger_vocab_parallel_ce():
    from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy

    def op(logits, target, label_smoothing):
        return LigerVocabParallelCrossEntropy(label_smoothing=label_smoothing)(logits, target)

    def reference(logits, target, label_smoothing):
        loss = F.cross_entropy(
            logits.float().flatten(0, 1), target.flatten(), reduction="none", label_smoothing=label_smoothing
        )
        return loss.view(target.shape)

    target = randint(0, 2000, 48, 2)
    target[40:, 1] = -100
    return op, (randn(48, 2, 2000), target), {"label_smoothing": 0.1}, reference


def fla_pack_sequence():
    from fla.ops.utils.pack import pack_sequence as op

    def reference(x, cu_seqlens, padding_side):
        at = torch.arange(x.shape[1], device=x.device)
        return x[(at.flip(0) if padding_side == "left" else at) < cu_seqlens.diff()[:, None]]

    return op, (randn(4, 64, 256), ints(0, 37, 101, 122, 172)), {"padding_side": "left"}, reference


def fla_rwkv7_output_gate():
    from fla.ops.rwkv7.gate_output_correction import gate_output_correction as op

    def reference(o, r, k, r_k, v, g):
        bonus = (r.float() * k.float() * r_k.float()).sum(-1, keepdim=True) * v.float()
        return ((o.float() + bonus.flatten(2)) * g.float()).to(o.dtype)

    r, k, v = (randn(2, 64, 4, 64) for _ in range(3))
    return op, (randn(2, 64, 256), r, k, randn(4, 64) / 10, v, randn(2, 64, 256)), {}, reference


def fla_recurrent_comba():
    from fla.ops.comba import fused_recurrent_comba as op

    def reference(q, k, p, v, g, beta, initial_state, output_final_state):
        out, state = torch.empty_like(v, dtype=q.dtype), initial_state.float()
        q, k, p = (t.float().repeat_interleave(v.shape[2] // t.shape[2], 2)[..., None] for t in (q, k, p))
        for t in range(v.shape[1]):
            change = beta[:, t, :, None].float() * (v[:, t].float() - (p[:, t] * state).sum(2))
            state = state * g[:, t, :, None, None].float().exp() + k[:, t] * change[:, :, None]
            out[:, t] = (q[:, t] * state).sum(2) * q.shape[3] ** -0.5
        return out, state if output_final_state else None

    q, k = (F.normalize(randn(2, 48, 2, 64), dim=-1) for _ in range(2))
    gates = F.logsigmoid(2 + rand(2, 48, 4)), randn(2, 48, 4).sigmoid()
    kwargs = {"initial_state": randn(2, 4, 64, 64, dtype=FP32), "output_final_state": True}
    return op, (q, k, k * randn(2, 1).sigmoid(), randn(2, 48, 4, 64), *gates), kwargs, reference


def conch_mixed_gemm():
    from conch.ops.quantization.gemm import mixed_precision_gemm as op

    def reference(x, packed, scales, zeros, weight_size_bits, weight_bias, group_size):
        shifts = torch.arange(0, 32, weight_size_bits, device=x.device)[:, None]
        levels = ((packed[:, None] >> shifts) % 2**weight_size_bits).flatten(0, 1) - weight_bias
        group = torch.arange(len(levels), device=x.device) // group_size
        weight = ((levels - zeros[group].float()) * scales[group].float()).to(x.dtype)
        return (x.float() @ weight.float()).to(x.dtype)

    x, packed = randn(96, 512), randint(-(2**31), 2**31, 512 // 8, 256).int()
    scales, zeros = (0.005 + 0.005 * rand(4, 256)).to(x.dtype), randint(6, 10, 4, 256).to(x.dtype)
    return op, (x, packed, scales, zeros), {"weight_size_bits": 4, "weight_bias": 0, "group_size": 128}, reference


def conch_dequantize_fp4():
    from conch.ops.quantization.bitsandbytes.functional import QuantState, dequantize_4bit

    def op(packed, absmax, blocksize, dtype):
        shape = torch.Size([2 * packed.numel()])
        state = QuantState(absmax=absmax, shape=shape, dtype=dtype, blocksize=blocksize, quant_type="fp4")
        return dequantize_4bit(packed, state, blocksize=blocksize, quant_type="fp4")

    def reference(packed, absmax, blocksize, dtype):
        sizes = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3], device=packed.device) / 12  # the FP4 code
        levels = torch.cat((sizes, -sizes))[torch.stack((packed >> 4, packed & 15), -1).flatten().long()]
        return (levels * absmax.repeat_interleave(blocksize)[: len(levels)]).to(dtype)

    args = randint(0, 256, 8192, 1, dtype=torch.uint8), 2 + rand(256)
    return op, args, {"blocksize": 64, "dtype": torch.bfloat16}, reference


def mamba_chunk_output():
    from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_fwd

    def op(cb, x, dt, dA_cumsum, C, states, D):
        return _chunk_scan_fwd(cb, x, dt, dA_cumsum, C, states, D)[0]

    def reference(cb, x, dt, dA_cumsum, C, states, D):
        (chunks, size), length, share = dt.shape[2:], x.shape[1], x.shape[2] // C.shape[2]
        xs, Cs = (
            F.pad(t.float(), (0, 0, 0, 0, 0, chunks * size - length)).unflatten(1, (chunks, size)) for t in (x, C)
        )
        dt, decay = dt.float().transpose(1, 2), dA_cumsum.float().transpose(1, 2)
        mix = cb.float().repeat_interleave(share, 2) * (decay[..., None] - decay[..., None, :]).tril().exp()
        within = torch.einsum("bchts,bcshp->bcthp", (mix * dt[..., None, :]).tril(), xs)
        carried = torch.einsum("bcthn,bchpn->bcthp", Cs.repeat_interleave(share, 3), states.float())
        out = within + carried * decay.mT.exp()[..., None] + xs * D.float()[:, None]
        return out.flatten(1, 2)[:, :length].to(x.dtype)

    B, C, dt = randn(2, 256, 2, 64), randn(2, 256, 2, 64), F.softplus(randn(2, 4, 4, 64, dtype=FP32) - 4)
    cb = torch.einsum("bctgn,bcsgn->bcgts", *(t.float().unflatten(1, (4, 64)) for t in (C, B))).contiguous()
    steps = dt, (-(1 + rand(4, 1, 1)) * dt).cumsum(-1)
    return op, (cb, randn(2, 256, 4, 64), *steps, C, randn(2, 4, 4, 64, 64) / 4, randn(4, dtype=FP32)), {}, reference


def mlstm_simple_gla():
    from mlstm_kernels.baselines.flash_linear_attention.simple_gla import chunk_simple_gla

    def op(q, k, v, g):
        return chunk_simple_gla(q, k, v, g)[0]

    def reference(q, k, v, g):
        decay = g.double()[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().float()
        return ((q.float() @ k.float().mT * decay).tril() @ v.float() * q.shape[-1] ** -0.5).to(q.dtype)

    q, k, v = (randn(2, 4, 256, 64) for _ in range(3))
    return op, (q, k, v, F.logsigmoid(3 + randn(2, 4, 256))), {}, reference


def flashinfer_ulysses_pack():
    from flashinfer.triton.ulysses import _pack_ulysses_qkv_head_chunk as pack

    def op(q, k, v, world_size, head_offset, head_count):
        out = q.new_empty(*q.shape[:2], world_size * head_count, 3 * q.shape[3])
        band = {"local_heads": q.shape[2] // world_size, "head_offset": head_offset, "head_count": head_count}
        pack(out, q, k, v, world_size=world_size, **band)
        return out

    def reference(q, k, v, world_size, head_offset, head_count):
        return torch.cat((q, k, v), -1).unflatten(2, (world_size, -1)).narrow(3, head_offset, head_count).flatten(2, 3)

    q, k, v = (randn(2, 48, 8, 64) for _ in range(3))
    return op, (q, k, v), {"world_size": 2, "head_offset": 1, "head_count": 2}, reference


def torch_renorm():
    def reference(x, p, dim, maxnorm):
        others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
        norm = torch.linalg.vector_norm(x.float(), p, others, keepdim=True)
        return (x.float() * torch.where(norm > maxnorm, maxnorm / (norm.clamp(min=maxnorm) + 1e-7), 1)).to(x.dtype)

    x = randn(128, 512)
    return torch.renorm, (x * rand(128, 1).to(x.dtype),), {"p": 2, "dim": 0, "maxnorm": 10.0}, reference


def torch_reflection_pad():
    def op(x, pad):
        return F.pad(x, pad, "reflect")

    def reference(x, pad):
        out = x.double()
        for dim, before, after in ((-1, *pad[:2]), (-2, *pad[2:])):
            last = x.shape[dim] - 1
            at = torch.arange(-before, last + 1 + after, device=x.device)
            out = out.index_select(dim, last - (last - at.abs()).abs())
        return out.to(x.dtype)

    return op, (randn(2, 16, 32, 40),), {"pad": (3, 3, 2, 2)}, reference


def torch_segment_reduce():
    def op(x, lengths):
        return torch.segment_reduce(x, "max", lengths=lengths)

    def reference(x, lengths):
        floor = x.new_full((1, *x.shape[1:]), -torch.inf)
        return torch.stack([torch.cat((floor, rows)).amax(0) for rows in x.split(lengths.tolist())])

    return op, (randn(256, 128, dtype=FP32), ints(37, 64, 5, 90, 1, 59, dtype=torch.int64)), {}, reference


KERNELS = {
    "liger_vocab_parallel_ce": liger_vocab_parallel_ce,
    "fla_pack_sequence": fla_pack_sequence,
    "fla_rwkv7_output_gate": fla_rwkv7_output_gate,
    "fla_recurrent_comba": fla_recurrent_comba,
    "conch_mixed_gemm": conch_mixed_gemm,
    "conch_dequantize_fp4": conch_dequantize_fp4,
    "mamba_chunk_output": mamba_chunk_output,
    "mlstm_simple_gla": mlstm_simple_gla,
    "flashinfer_ulysses_pack": flashinfer_ulysses_pack,
    "torch_renorm": torch_renorm,
    "torch_reflection_pad": torch_reflection_pad,
    "torch_segment_reduce": torch_segment_reduce,
}
