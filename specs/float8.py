"""The float8 2:4 weight: `scaled_linear`, a layer that rounds its own input, and each kernel variant.

Operands are drawn in a wider dtype, as numbers that e4m3 holds exactly, and converted for the op only.
"""

from typing import Any

import torch
import torch.nn.functional as F

import impl
from impl.semi_structured.kernels.launch import prepare
from impl.semi_structured.kernels.variants import Mma
from opcheck import OneOf, Size, Spec, Tensor, Tolerance, batch
from specs.semi_structured import VARIANTS, Bias, Results, forced_plan

Dense = torch.Tensor
FLOAT8, LARGEST = torch.float8_e4m3fn, 448.0
OUT_DTYPES = torch.bfloat16, torch.float16, torch.float32
# Hopper's tensor cores keep about 14 bits of a float8 sum, which float16's 11 bound.
SHORT_SUMS = Tolerance(accumulator=torch.float16)


def exact_in_float8(values: Dense, *_: Any) -> Dense:
    return values.float().clamp(-LARGEST, LARGEST).to(FLOAT8).to(values.dtype)


def pruned_and_exact(values: Dense, *_: Any) -> Dense:
    return impl.prune_2_4(exact_in_float8(values))


def with_a_known_scale(values: Dense, *_: Any) -> Dense:
    """Each row's largest magnitude is 448 / 64, so that rounding it with its own scale loses nothing."""
    values = exact_in_float8(values.float() * 64).to(values.dtype) / 64
    values[..., :1] = LARGEST / 64
    return values


def pruned_with_a_known_scale(values: Dense, *_: Any) -> Dense:
    return impl.prune_2_4(with_a_known_scale(values))


def in_float8(x: Dense) -> Dense:
    """With the strides and the offset that were drawn."""
    whole = x.new_empty(0).set_(x.untyped_storage())
    return whole.to(FLOAT8).as_strided(x.shape, x.stride(), x.storage_offset())


def packed_in_float8(w: Dense) -> Dense:
    return impl.to_sparse_semi_structured(in_float8(w))


def packed_with_scales(w: Dense) -> Dense:
    return impl.to_sparse_semi_structured(w, backend="float8")


def sparse_scaled(x: Dense, w: Dense, x_scale: Dense, w_scale: Dense, b: Bias, like: Dense, fast_accum: bool) -> Dense:
    """`like` carries the drawn dtype, which x and w have lost."""
    return impl.scaled_linear(x, w, x_scale, w_scale, b, like.dtype, fast_accum=fast_accum)


def dense_scaled(x: Dense, w: Dense, x_scale: Dense, w_scale: Dense, b: Bias, like: Dense, fast_accum: bool) -> Dense:
    y = F.linear(x.to(x_scale.dtype), w.to(x_scale.dtype)) * w_scale * x_scale
    return (y if b is None else y + b).to(like.dtype)


def unpacked(w: Dense) -> Dense:
    return w.to_dense().to(torch.float32, copy=True)


@torch.library.custom_op("opcheck_specs::planned_scaled_linear", mutates_args=())
def planned_scaled_linear(
    x: Dense, packed: list[Dense], x_scale: Dense, w_scale: Dense, index: int, split: int, fast_accum: bool
) -> Dense:
    """The product on one kernel variant, whatever the shape. Where that cannot run, the usual choice does."""
    features, out_dtype = len(w_scale), torch.bfloat16
    variant = VARIANTS[index]
    has_the_registers = fast_accum or isinstance(variant, Mma) or variant.can_promote
    if features and has_the_registers and (plan := forced_plan(x, index, split)):
        product = prepare(x.shape, features, FLOAT8, x.device, plan, out_dtype, fast_accum=fast_accum)
        return product(x, *packed, None, None, 1.0, (x_scale, w_scale))
    shape = [features, x.shape[1]]
    return torch.ops.impl.semi_structured_scaled_linear(x, packed, shape, x_scale, w_scale, None, out_dtype, fast_accum)


@planned_scaled_linear.register_fake
def _(x: Dense, packed: list[Dense], x_scale: Dense, w_scale: Dense, *_: int) -> Any:
    return x.new_empty((x.shape[0], w_scale.shape[0]), dtype=torch.bfloat16)


def on_every_variant(x: Dense, w: Any, x_scale: Dense, w_scale: Dense, split: int, fast_accum: bool) -> Results:
    packed = [w.packed_values, w.packed_metadata]
    return tuple(
        planned_scaled_linear(x, packed, x_scale, w_scale, index, split, fast_accum) for index in range(len(VARIANTS))
    )


def once_for_every_variant(x: Dense, w: Dense, x_scale: Dense, w_scale: Dense, split: int, fast_accum: bool) -> Results:
    return tuple(dense_scaled(x, w, x_scale, w_scale, None, x, fast_accum) for _ in VARIANTS)


b, m, n, k = Size("b", example=2), Size("m"), Size("n", example=16), Size("k", example=32, multiple_of=4)
x = Tensor(m, k, pattern=exact_in_float8, convert=in_float8, grad=False)
w = Tensor(n, k, pattern=pruned_and_exact, convert=packed_in_float8, grad=False)
FINITE = "normal", "positive", "negative", "integers", "zeros", "zero_rows", "one_hot"

scaled_linear = Spec(
    sparse_scaled,
    dense_scaled,
    args={
        "x": Tensor(b, m, k, pattern=exact_in_float8, convert=in_float8, grad=False),
        "w": w,
        "x_scale": Tensor(b, m, 1, dtype=torch.float32),
        "w_scale": Tensor(n, dtype=torch.float32, broadcast=[0]),
        "b": Tensor(n, optional=True),
        "like": Tensor(1, grad=False),
        "fast_accum": OneOf(False, True),
    },
    dtypes=OUT_DTYPES,
    multilinear=True,
    tolerance=SHORT_SUMS,
)
layer_float8 = Spec(
    F.linear,
    F.linear,
    args={
        "x": Tensor(*batch(1), m, k, pattern=with_a_known_scale, values=FINITE, grad=False),
        "w": Tensor(n, k, pattern=pruned_with_a_known_scale, values=FINITE, convert=packed_with_scales, grad=False),
        "b": Tensor(n, optional=True, grad=False),
    },
    dtypes=OUT_DTYPES,
    multilinear=True,
    tolerance=SHORT_SUMS,
)
copies_float8 = Spec(unpacked, torch.clone, args={"w": w})
kernels_float8 = Spec(
    on_every_variant,
    once_for_every_variant,
    args={
        "x": x,
        "w": w,
        "x_scale": Tensor(m, 1, dtype=torch.float32, grad=False),
        "w_scale": Tensor(n, dtype=torch.float32, grad=False),
        "split": OneOf(1, 0, 2, 3, 4, 8),
        "fast_accum": OneOf(False, True),
    },
    dtypes=[torch.bfloat16],
    multilinear=True,
    tolerance=SHORT_SUMS,
)
