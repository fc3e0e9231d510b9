"""Twelve public kernels, with examples and references written without sight of opcheck. run.py runs them.

Each function gives an op, its arguments, its keywords and a reference. expected.md has their faults.
"""

import torch
import torch.nn.functional as F
from tensors import DEVICE, DTYPE, FP32, ints, rand, randint, randn, unit_rms


def liger_attn_res():
    from liger_kernel.transformers.functional import liger_attn_res as op

    def reference(blocks, w_query, w_norm, eps=1e-6):
        values = blocks.float()
        scores = (unit_rms(values, eps) * w_norm.float() * w_query.float()).sum(-1, keepdim=True)
        return (scores.softmax(0) * values).sum(0).to(blocks.dtype)

    return op, (randn(4, 2, 64, 512), randn(512) * 0.02, 1 + randn(512) / 10), {"eps": 1e-6}, reference


def liger_multi_token_attention():
    from liger_kernel.transformers.functional import liger_multi_token_attention as op

    def reference(scores, weight, bias, padding=0):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        probabilities = scores.float().masked_fill(future, -torch.inf).softmax(-1)
        past = weight.shape[-2] - 1  # the convolution is causal along the queries
        padded = F.pad(probabilities, (padding, padding, past, 2 * padding - past))
        return F.conv2d(padded, weight.float(), bias.float()).tril().to(scores.dtype)

    return op, (randn(2, 4, 64, 64), randn(4, 4, 3, 3) / 6, randn(4) / 10), {"padding": 1}, reference


def fla_token_shift():
    from fla.modules.token_shift import token_shift as op

    def reference(x):
        return F.pad(x, (0, 0, 1, 0))[:, :-1] - x

    return op, (randn(2, 128, 512),), {}, reference


def fla_recurrent_rwkv4():
    from fla.ops.rwkv4 import fused_recurrent_rwkv4 as op

    def reference(w, u, k, v, state):
        (a, b, top), outputs = state.float()[:, :, 0].unbind(1), []  # numerator and denominator, over exp(top)
        for key, value in zip(k.float().unbind(1), v.float().unbind(1)):
            old, new = torch.stack((top, u.float() + key)).softmax(0)
            outputs.append((old * a + new * value) / (old * b + new))
            decayed = top - w.float().exp()
            top = torch.where(decayed > key, decayed, key)
            old, new = (decayed - top).exp(), (key - top).exp()
            a, b = old * a + new * value, old * b + new
        return torch.stack(outputs, 1).to(k.dtype), torch.stack((a, b, top), 1)[:, :, None].to(state.dtype)

    w, u, k, v = (randn(*shape, dtype=FP32) for shape in ((256,), (256,), (2, 32, 256), (2, 32, 256)))
    state = torch.stack((randn(2, 1, 256, dtype=FP32), 1 + rand(2, 1, 256), randn(2, 1, 256, dtype=FP32)), 1)
    return op, (w, u, k, v, state), {}, reference  # float32, as RWKV-4 runs this step


def conch_int8_quant():
    from conch.ops.quantization.int8 import scaled_int8_quant as op

    def reference(x, scale):  # truncates, as conch's own reference does
        return (x.float() * scale.reciprocal()).clamp(-128, 127).to(torch.int8), scale

    return op, (randn(83, 1024) * 100, torch.tensor([2.1], device=DEVICE)), {}, reference


def conch_rotary_embedding():
    from conch.ops.embedding.rotary_embedding import rotary_embedding as op

    def reference(positions, query, key, head_size, cos_sin_cache):
        cos, sin = cos_sin_cache[positions].float()[:, None].chunk(2, -1)
        for tensor in (query, key):
            rotated = tensor.unflatten(-1, (-1, head_size))[..., : cos_sin_cache.shape[-1]]
            x, y = rotated.float().chunk(2, -1)
            rotated.copy_(torch.cat((x * cos - y * sin, y * cos + x * sin), -1))
        return query, key

    angles = torch.outer(torch.arange(1024.0), 10000 ** -(torch.arange(32) / 32)).to(DEVICE)
    cache = torch.cat((angles.cos(), angles.sin()), -1).to(DTYPE)
    return op, (randint(0, 1024, 128), randn(128, 8 * 64), randn(128, 2 * 64), 64, cache), {}, reference


def cce_linear_cross_entropy():
    from cut_cross_entropy import linear_cross_entropy as op

    def reference(embeddings, classifier, targets, shift=False):
        if shift:
            embeddings, targets = embeddings[..., :-1, :], targets[..., 1:]
        logits = embeddings.float() @ classifier.float().T
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten())

    return op, (randn(2, 128, 256), randn(2048, 256) / 16, randint(0, 2048, 2, 128)), {"shift": True}, reference


def torch_prelu():
    def reference(x, slope):
        return torch.where(x > 0, x.float(), x.float() * slope.float()[:, None, None]).to(x.dtype)

    return F.prelu, (randn(4, 32, 14, 14), 0.25 + randn(32) / 20), {}, reference


def optimi_stableadamw():
    from optimi import stableadamw

    def op(params, grads, exp_avgs, exp_avg_sqs, **settings):
        scratch = [torch.zeros(1, device=p.device) for p in params]  # the optimiser keeps these at zero between steps
        unused = [None] * len(params)  # eps_sqs, which only its torch paths read
        stableadamw(params, grads, exp_avgs, exp_avg_sqs, unused, triton=True, mean_squares=scratch, **settings)

    def reference(params, grads, exp_avgs, exp_avg_sqs, *, lr, beta1, beta2, weight_decay, eps, step):
        t = step.add_(1).item()
        b1, b2 = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in (beta1, beta2))  # debiased betas
        for p, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs):
            m.copy_(b1 * m.float() + (1 - b1) * g.float())
            v.copy_(b2 * v.float() + (1 - b2) * g.float().square())
            rate = lr / (g.float().square() / v.float().clamp(min=eps**2)).mean().sqrt().clamp(min=1)
            p.copy_(p.float() * (1 - rate * weight_decay) - rate * m.float() / (v.float().sqrt() + eps))

    params, grads, means, roots = ([randn(*s, dtype=FP32) / 10 for s in ((256, 128), (256,))] for _ in range(4))
    kwargs = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-6}
    kwargs["step"] = torch.tensor(9, dtype=torch.int32)  # the optimiser keeps it on the CPU
    return op, (params, grads, means, [r * r + 1e-3 for r in roots]), kwargs, reference


def ao_fp8_weight_dequant():
    from torchao.kernel.blockwise_quantization import fp8_blockwise_weight_dequant as op

    def reference(x, scales, block_size=128):
        spread = scales.repeat_interleave(block_size, 0).repeat_interleave(block_size, 1)
        return (x.float() * spread[: x.shape[0], : x.shape[1]]).to(torch.get_default_dtype())

    weight = (randn(256, 512, dtype=FP32) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    return op, (weight, 0.005 + rand(2, 4) / 100), {}, reference


def torch_batch_norm():
    def reference(x, running_mean, running_var, weight, bias, training, momentum=0.1, eps=1e-5):
        var, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0) if training else (running_var, running_mean)
        if training:
            count = x.numel() // x.shape[1]
            running_mean.copy_((1 - momentum) * running_mean + momentum * mean.detach())
            running_var.copy_((1 - momentum) * running_var + momentum * var.detach() * count / (count - 1))
        y = (x.float() - mean[:, None, None]) * (weight * torch.rsqrt(var + eps))[:, None, None]
        return (y + bias[:, None, None]).to(x.dtype)

    statistics = randn(32, dtype=FP32) / 10, 0.5 + rand(32)
    args = randn(8, 32, 14, 14), *statistics, randn(32, dtype=FP32), randn(32, dtype=FP32)
    return F.batch_norm, args, {"training": True}, reference


def torch_embedding_bag():
    def reference(indices, table, offsets, mode="mean"):
        bag = (torch.arange(len(indices), device=indices.device)[:, None] >= offsets).sum(1) - 1
        sums = table.float().new_zeros(len(offsets), table.shape[1]).index_add(0, bag, table.float()[indices])
        sizes = torch.bincount(bag, minlength=len(offsets)).clamp(min=1)[:, None]
        return (sums / sizes if mode == "mean" else sums).to(table.dtype)

    offsets = ints(0, 7, 40, 41, 90, 128, 200, 230, dtype=torch.int64)
    return F.embedding_bag, (randint(0, 1000, 256), randn(1000, 128), offsets), {"mode": "mean"}, reference


KERNELS = {
    "liger_attn_res": liger_attn_res,
    "liger_multi_token_attention": liger_multi_token_attention,
    "fla_token_shift": fla_token_shift,
    "fla_recurrent_rwkv4": fla_recurrent_rwkv4,
    "conch_int8_quant": conch_int8_quant,
    "conch_rotary_embedding": conch_rotary_embedding,
    "cce_linear_cross_entropy": cce_linear_cross_entropy,
    "torch_prelu": torch_prelu,
    "optimi_stableadamw": optimi_stableadamw,
    "ao_fp8_weight_dequant": ao_fp8_weight_dequant,
    "torch_batch_norm": torch_batch_norm,
    "torch_embedding_bag": torch_embedding_bag,
}
