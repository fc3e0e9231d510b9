"""A 2:4 sparse linear layer, and two of them back to back."""

import torch
import torch.nn.functional as F

import impl
from opcheck import Size, Spec, Tensor, batch

Pair = tuple[torch.Tensor, torch.Tensor]


def sparse_linear(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None) -> Pair:
    return F.linear(x, w, b), x @ w.t()


def dense_linear(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None) -> Pair:
    product = torch.einsum("...k,nk->...n", x, w)
    return product if b is None else product + b, product


def two_layers(x: torch.Tensor, w1: torch.Tensor, b1: torch.Tensor | None, w2: torch.Tensor) -> torch.Tensor:
    """Both the op and its reference: only the op's weights are converted."""
    return F.linear(F.linear(x, w1, b1).contiguous().relu(), w2)


def weight(rows: Size, columns: Size) -> Tensor:
    return Tensor(rows, columns, pattern="two_four", convert=impl.to_sparse_semi_structured)


m, n = Size("m", example=8, optional=True), Size("n", example=16)
k, hidden = Size("k", example=32, multiple_of=4), Size("hidden", example=24, multiple_of=4)
DTYPES = torch.float16, torch.bfloat16, torch.float32

linear = Spec(
    sparse_linear,
    dense_linear,
    args={"x": Tensor(*batch(), m, k), "w": weight(n, k), "b": Tensor(n, optional=True)},
    dtypes=DTYPES,
    multilinear=True,
)

mlp = Spec(
    two_layers,
    two_layers,
    args={
        "x": Tensor(*batch(), m, k),
        "w1": weight(hidden, k),
        "b1": Tensor(hidden, optional=True),
        "w2": weight(n, hidden),
    },
    dtypes=DTYPES,
)
