"""The public kernels to mutate. Each has its kernels and its launcher in one file, which a mutant replaces."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Subject:
    module: str
    op: str
    reference: Callable
    args: Callable  # from `new`, which makes a float tensor of a shape, and one entry of `sizes`
    sizes: list[tuple[int, ...]]  # the first is the example's; only the differential run sees the others
    options: tuple[dict, ...] = ({},)  # keywords, likewise
    unreached: tuple[str, ...] = ()  # functions, and conditions that never hold, for the calls that the reference takes
    has_backward: bool = True


def softmax(x):
    return torch.softmax(x, -1)


def layer_norm(x, w, b, eps):
    return F.layer_norm(x, x.shape[-1:], w, b, eps)


def relu_squared(x):
    return F.relu(x).square()


def embedding(table, indices):
    return F.embedding(indices, table)


def swiglu(xy):
    x, y = xy.float().chunk(2, -1)
    return (F.silu(x) * y).to(xy.dtype)


def state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus=False):
    step = dt.float() + dt_bias
    step = (F.softplus(step) if dt_softplus else step)[..., None]
    new = state.float() * (step * A).exp() + step * B.float()[:, None] * x.float()[..., None]
    state.copy_(new)
    return (((new * C.float()[:, None]).sum(-1) + D * x.float()) * F.silu(z.float())).to(x.dtype)


def rotary(x, cos, sin, interleaved=False, conjugate=False):
    cos, sin = (table[: x.shape[1], None].float() for table in (cos, -sin if conjugate else sin))
    turned, rest = x.float().tensor_split([2 * cos.shape[-1]], -1)
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1 if interleaved else -2).flatten(-2)
    return torch.cat((turned, rest), -1).to(x.dtype)


def cross_entropy(logits, labels, label_smoothing=0.0, lse_square_scale=0.0):
    z = lse_square_scale * logits.float().logsumexp(-1).square() * (labels != -100)
    return F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=label_smoothing) + z, z.detach()


def mean_pooling(x, chunk_size):
    return torch.stack([chunk.mean(1) for chunk in x.float().split(chunk_size, 1)], 1).to(x.dtype)


def l2norm(x):
    return (x.float() * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


def hgrn(x, g):
    state, out = 0.0, []
    for x_t, g_t in zip(x.float().unbind(1), g.float().unbind(1)):
        state = g_t.exp() * state + x_t
        out.append(state)
    return torch.stack(out, 1).to(x.dtype), None


def addmm(x, a, b):
    return (x.float() + a.float() @ b.float()).to(a.dtype)


def one_tensor(new, *shape):
    return (new(*shape),)


def layer_norm_args(new, *shape):
    return new(*shape), new(shape[-1]), new(shape[-1]), 1e-5


def embedding_args(new, words, width, *shape):
    return new(words, width), torch.randint(words, shape)


def state_update_args(new, batch, dim, dstate):
    state, x, dt, A = new(batch, dim, dstate), new(batch, dim), new(batch, dim), -1 - new(dim, dstate).sigmoid()
    return state, x, dt, A, new(batch, dstate), new(batch, dstate), new(dim), new(batch, dim), new(dim).sigmoid() - 4


def rotary_args(new, batch, length, heads, width, positions, half):
    angles = new(positions, half)
    return new(batch, length, heads, width), angles.cos(), angles.sin()


def cross_entropy_args(new, rows, classes):
    labels = torch.randint(classes, (rows,))
    if rows % 2:  # not the example
        labels[:3] = torch.tensor([classes - 1, 0, -100])[:rows]
    return new(rows, classes), labels


def pooling_args(new, chunk_size, *shape):
    return new(*shape), chunk_size


def hgrn_args(new, *shape):
    return new(*shape), F.logsigmoid(new(*shape))


def addmm_args(new, batch, m, k, n):
    return new(n), new(batch, m, k), new(k, n) / 16


ROWS = [(2, 2, 64), (3, 37), (1, 1), (2, 1, 129), (2, 512), (3, 513), (2, 4097)]

SUBJECTS = {
    "liger_softmax": Subject(
        "liger_kernel.ops.softmax",
        "LigerSoftmaxFunction.apply",
        softmax,
        one_tensor,
        [*ROWS, (1, 65536), (2, 65537)],
    ),
    "liger_layer_norm": Subject(
        "liger_kernel.ops.layer_norm",
        "LigerLayerNormFunction.apply",
        layer_norm,
        layer_norm_args,
        [*ROWS, (9, 5)],
        unreached=("X.device.type == 'xpu'", "X.device.type == 'npu'"),
    ),
    "liger_relu_squared": Subject(
        "liger_kernel.ops.relu_squared", "LigerReLUSquaredFunction.apply", relu_squared, one_tensor, ROWS
    ),
    "liger_embedding": Subject(
        "liger_kernel.ops.experimental.embedding",
        "LigerEmbeddingFunction.apply",
        embedding,
        embedding_args,
        [(100, 64, 2, 32), (7, 37, 5), (1, 1, 1), (3, 4, 9), (50, 129, 3, 43), (9, 256, 128), (300, 300, 2)],
    ),
    "mamba_swiglu": Subject(
        "mamba_ssm.ops.triton.k_activations",
        "swiglu",
        swiglu,
        one_tensor,
        [(2, 2, 64), (3, 38), (1, 2), (2, 1, 130), (2, 128), (3, 66), (2, 6)],
        unreached=("RECOMPUTE_OUTPUT", "recompute_output"),
    ),
    "mamba_state_update": Subject(
        "mamba_ssm.ops.triton.selective_state_update",
        "selective_state_update",
        state_update,
        state_update_args,
        [(2, 32, 16), (3, 37, 5), (1, 1, 1), (2, 17, 17), (2, 9, 33), (1, 5, 65), (2, 5, 129)],
        ({"dt_softplus": True}, {"dt_softplus": False}),
        unreached=("HAS_STATE_BATCH_INDICES", "TIE_HDIM", "selective_state_update_ref"),
        has_backward=False,
    ),
    "flash_rotary": Subject(
        "flash_attn.ops.triton.rotary",
        "apply_rotary",
        rotary,
        rotary_args,
        [
            (2, 8, 2, 32, 8, 16),
            (2, 9, 3, 14, 9, 7),
            (1, 1, 1, 2, 1, 1),
            (2, 5, 1, 21, 11, 6),
            (1, 17, 2, 8, 20, 4),
            (1, 5, 3, 256, 5, 128),
            (2, 3, 2, 132, 3, 65),
        ],
        ({}, {"interleaved": True}, {"conjugate": True}),
        unreached=("IS_VARLEN", "is_varlen", "IS_SEQLEN_OFFSETS_TENSOR", "isinstance(seqlen_offsets, torch.Tensor)"),
        has_backward=False,
    ),
    "flash_cross_entropy": Subject(
        "flash_attn.ops.triton.cross_entropy",
        "cross_entropy_loss",
        cross_entropy,
        cross_entropy_args,
        [(4, 128), (5, 37), (1, 1), (3, 2), (3, 129), (3, 4097), (3, 16385)],
        ({"label_smoothing": 0.1, "lse_square_scale": 1e-2}, {}),
        unreached=("PRECOMPUTED_LSE", "use_precomputed_lse", "SPLIT", "world_size > 1"),
    ),
    "fla_mean_pooling": Subject(
        "fla.ops.utils.pooling",
        "mean_pooling",
        mean_pooling,
        pooling_args,
        [
            (16, 1, 32, 2, 16),
            (16, 2, 17, 2, 5),
            (16, 1, 1, 1, 1),
            (4, 2, 7, 1, 17),
            (64, 1, 63, 3, 33),
            (2, 1, 3, 1, 129),
        ],
        unreached=("IS_VARLEN", "cu_seqlens is not None", "chunk_indices is None and cu_seqlens is not None"),
    ),
    "fla_l2norm": Subject("fla.modules.norm.l2norm", "l2norm", l2norm, one_tensor, [*ROWS, (17, 5), (129, 3)]),
    "fla_hgrn": Subject(
        "fla.ops.hgrn.fused_recurrent",
        "fused_recurrent_hgrn",
        hgrn,
        hgrn_args,
        [(2, 4, 32), (2, 3, 37), (1, 1, 1), (3, 2, 5), (1, 2, 129), (1, 17, 3), (2, 1, 64)],
        unreached=(
            *("IS_VARLEN", "cu_seqlens is not None"),
            *("USE_INITIAL_STATE", "STORE_FINAL_STATE", "USE_FINAL_STATE_GRADIENT"),
        ),
    ),
    "fla_addmm": Subject(
        "fla.ops.utils.matmul",
        "addmm",
        addmm,
        addmm_args,
        [
            (2, 32, 64, 32),
            (2, 5, 37, 7),
            (1, 1, 1, 1),
            (1, 129, 65, 3),
            (1, 3, 129, 257),
            (3, 2, 16, 64),
            (1, 130, 5, 260),
        ],
        unreached=(
            *("matmul", "leaky_relu", "relu", "sigmoid", "HAS_ALPHA", "HAS_BETA"),
            *(f"ACTIVATION == '{name}'" for name in ("leaky_relu", "relu", "sigmoid", "tanh")),
        ),
        has_backward=False,
    ),
}
