"""The 2:4 tensor: each product on both back ends, and each of our kernel variants."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F

import impl
from impl.cuda import device_info
from impl.semi_structured.hardware import has_product_kernel
from impl.semi_structured.kernels.launch import prepare
from impl.semi_structured.kernels.plan import Plan
from impl.semi_structured.kernels.variants import MMA_VARIANTS, WGMMA_VARIANTS, Wgmma
from opcheck import OneOf, Size, Spec, Tensor, batch

Results = tuple[torch.Tensor, ...]
Bias = torch.Tensor | None
VARIANTS = (*MMA_VARIANTS, *WGMMA_VARIANTS)
TRANSPOSING = [index for index, variant in enumerate(VARIANTS) if isinstance(variant, Wgmma) and variant.can_transpose]
WITH_INFINITY = ("infinite", "special_rows", "masked")  # kinds of values


def sparse_fused(x: torch.Tensor, w: torch.Tensor, b: Bias, activation: str | None) -> torch.Tensor:
    return impl.linear(x, w, b, activation=activation)


def dense_fused(x: torch.Tensor, w: torch.Tensor, b: Bias, activation: str | None) -> torch.Tensor:
    y = F.linear(x, w, b)
    return getattr(F, activation)(y) if activation else y


# These are both ops and references: only the op's weight is converted. x has the weight's columns, and y its rows.
def mm_four_ways(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> Results:
    return torch.mm(x, w.t()), torch.mm(y, w), torch.mm(w, x.t()), torch.mm(w.permute(1, 0), y.t())


def addmm_three_ways(c: torch.Tensor, x: torch.Tensor, y: torch.Tensor, w: torch.Tensor, a: float, b: float) -> Results:
    return (
        torch.addmm(c, x, w.t(), alpha=a, beta=b),
        torch.addmm(y.t(), w, x.t(), alpha=a, beta=b),
        torch.addmm(x, y, w, alpha=a, beta=b),
    )


def matmul_four_ways(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> Results:
    return x @ w.T, y @ w, w @ x.mT, w.mT @ y.mT


def bmm_four_ways(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> Results:
    w = w.expand(x.shape[0], -1, -1)
    return torch.bmm(x, w.mT), torch.bmm(y, w), torch.bmm(w, x.mT), torch.bmm(w.transpose(1, 2), y.mT)


def sparse_copies(w: torch.Tensor) -> Results:
    return w.to_dense(), w.detach().t().clone().to_dense()


def dense_copies(w: torch.Tensor) -> Results:
    return w.clone(), w.t().clone()


def sparse_int8(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor, b: Bias) -> Results:
    return F.linear(x, w, b), impl.linear(x, w, b, activation="relu"), y @ w


def dense_int8(x: torch.Tensor, y: torch.Tensor, w: torch.Tensor, b: Bias) -> Results:
    linear = F.linear(x.double(), w.double(), None if b is None else b.double())
    return linear.int(), linear.relu().int(), (y.double() @ w.double()).int()


def forced_plan(x: torch.Tensor, index: int, split: int) -> Plan | None:
    """A plan for this variant, or None if the device or the shape rules it out. `split` 0 asks for paired blocks."""
    variant = VARIANTS[index]
    if not (
        x.numel() and has_product_kernel(x.device, x.dtype) and variant.runs_on(device_info(x.device.index), x.dtype)
    ):
        return None
    if isinstance(variant, Wgmma) and split == 0:
        return Plan(variant, paired=len(x) >= variant.rows)
    return Plan(variant, split if isinstance(variant, Wgmma) and variant.can_split(split) else 1)


@torch.library.custom_op("opcheck_specs::planned_linear", mutates_args=())
def planned_linear(x: torch.Tensor, packed: list[torch.Tensor], features: int, index: int, split: int) -> torch.Tensor:
    """The product on one kernel variant, whatever the shape. Where that cannot run, the usual choice does."""
    if features and (plan := forced_plan(x, index, split)):
        return prepare(x.shape, features, x.dtype, x.device, plan)(x, packed[0], packed[1], None, None, 1.0)
    return torch.ops.impl.semi_structured_linear(x, packed, [features, x.shape[1]], "native")


@planned_linear.register_fake
def _(x: torch.Tensor, packed: list[torch.Tensor], features: int, index: int, split: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], features), dtype=x.dtype if x.is_floating_point() else torch.int32)


def on_every_variant(x: torch.Tensor, w: impl.SemiStructuredTensor, split: int) -> Results:
    packed = [getattr(w, name) for name in ("packed_values", "packed_metadata")]
    return tuple(planned_linear(x, packed, w.shape[0], index, split) for index in range(len(VARIANTS)))


def once_for_every_variant(x: torch.Tensor, w: torch.Tensor, split: int) -> Results:
    y = x @ w.t() if x.is_floating_point() else (x.double() @ w.double().t()).int()
    return tuple(y.clone() for _ in VARIANTS)


@torch.library.custom_op("opcheck_specs::planned_transposed", mutates_args=())
def planned_transposed(
    y: torch.Tensor, packed: list[torch.Tensor], columns: int, index: int, split: int
) -> torch.Tensor:
    """The same for `y @ W`."""
    if columns and (plan := forced_plan(y, index, split)):
        product = prepare(y.shape, columns, y.dtype, y.device, plan, transposed=True)
        return product(y, packed[0], packed[1], None, None, 1.0)
    return torch.ops.impl.semi_structured_linear(y, packed, [y.shape[1], columns], "native", True)


@planned_transposed.register_fake
def _(y: torch.Tensor, packed: list[torch.Tensor], columns: int, index: int, split: int) -> torch.Tensor:
    return y.new_empty((y.shape[0], columns))


def on_every_transposing_variant(y: torch.Tensor, w: impl.SemiStructuredTensor, split: int) -> Results:
    packed = [getattr(w, name) for name in ("packed_values", "packed_metadata")]
    return tuple(planned_transposed(y, packed, w.shape[1], index, split) for index in TRANSPOSING)


def once_for_every_transposing_variant(y: torch.Tensor, w: torch.Tensor, split: int) -> Results:
    product = y @ w
    return tuple(product.clone() for _ in TRANSPOSING)


def to_cusparselt(dense: torch.Tensor) -> torch.Tensor:
    return impl.to_sparse_semi_structured(dense, backend="cusparselt")


def on_cusparselt(spec: Spec) -> Spec:
    """Leaves out two faults that are not ours: the product turns -inf into NaN, and packing leaks host memory."""
    args = {
        name: arg.but(values=[kind for kind in arg.values if kind not in WITH_INFINITY])
        for name, arg in spec.args.items()
        if isinstance(arg, Tensor)
    }
    args["w"] = args["w"].but(convert=to_cusparselt)
    return dataclasses.replace(spec, args={**spec.args, **args}, skip=["leak"])


def product(op: Callable[..., Results], **args: object) -> Spec:
    return Spec(op, op, args=args, dtypes=DTYPES, multilinear=True)


DTYPES = torch.float16, torch.bfloat16, torch.float32
b, m, n, k = Size("b", example=2), Size("m"), Size("n", example=16), Size("k", example=32, multiple_of=4)
w = Tensor(n, k, pattern="two_four", convert=impl.to_sparse_semi_structured)
x, y = Tensor(m, k), Tensor(m, n)
int8_bias = Tensor(n, dtype=torch.int32, low=-(2**20), high=2**20, optional=True)

fused_2_4 = Spec(
    sparse_fused,
    dense_fused,
    args={
        "x": Tensor(*batch(1), m, k),
        "w": w,
        "b": Tensor(n, optional=True),
        "activation": OneOf(None, "relu", "gelu", "silu"),
    },
    dtypes=DTYPES,
)
mm_2_4 = product(mm_four_ways, x=x, y=y, w=w)
addmm_2_4 = product(addmm_three_ways, c=Tensor(n), x=x, y=y, w=w, alpha=OneOf(1, 2, 0.5), beta=OneOf(1, 0, 3))
matmul_2_4 = product(matmul_four_ways, x=Tensor(*batch(), m, k), y=Tensor(*batch(), m, n), w=w)
bmm_2_4 = product(bmm_four_ways, x=Tensor(b, m, k), y=Tensor(b, m, n), w=w)
copies_2_4 = Spec(sparse_copies, dense_copies, args={"w": w}, dtypes=(*DTYPES, torch.int8))
int8_2_4 = Spec(sparse_int8, dense_int8, args={"x": x, "y": y, "w": w, "b": int8_bias}, dtypes=[torch.int8])
kernels_2_4 = Spec(
    on_every_variant,
    once_for_every_variant,
    args={"x": x, "w": w, "split": OneOf(1, 0, 2, 3, 4, 8)},
    dtypes=(torch.float16, torch.bfloat16, torch.int8),
    multilinear=True,
)
kernels_transposed = Spec(
    on_every_transposing_variant,
    once_for_every_transposing_variant,
    args={"y": y, "w": w, "split": OneOf(1, 0, 2, 3, 4, 8)},
    dtypes=(torch.float16, torch.bfloat16),
    multilinear=True,
)

fused_cusparselt = on_cusparselt(fused_2_4)
mm_cusparselt = on_cusparselt(mm_2_4)
addmm_cusparselt = on_cusparselt(addmm_2_4)
matmul_cusparselt = on_cusparselt(matmul_2_4)
bmm_cusparselt = on_cusparselt(bmm_2_4)
copies_cusparselt = on_cusparselt(copies_2_4)
int8_cusparselt = on_cusparselt(int8_2_4)
