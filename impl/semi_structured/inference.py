"""The op that a compiled graph calls for a layer that needs no gradient. It is built for little host time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from impl.dispatch import is_watched
from impl.semi_structured import ops
from impl.semi_structured.backends import find_backend
from impl.semi_structured.epilogue import Product

_library = torch.library.Library("impl", "FRAGMENT")
_library.define(
    "semi_structured_inference(Tensor x, Tensor[] packed, SymInt features, SymInt columns, str backend, "
    "Tensor? bias=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
linear = torch.ops.impl.semi_structured_inference.default

_checked_products: dict[tuple, Product | None] = {}
_MOST_CHECKED_PRODUCTS = 4096


def _run(
    x: Tensor, packed: Sequence[Tensor], features: int, columns: int, backend: str, bias: Tensor | None = None
) -> Tensor:
    """`x @ W.T + bias`. Only the first call of each kind is checked: `packed` must come from one 2:4 weight."""
    kind: tuple = x.shape, x.dtype, x.device, packed[0].nbytes, packed[0].get_device(), features, columns, backend
    if bias is not None:
        kind += bias.shape, bias.dtype, bias.device
    if product := _checked_products.get(kind):
        return product(x, *packed, bias, None, 1.0)
    y = ops.run_linear(x, packed, (features, columns), backend, False, bias)
    if x.numel() and features:
        if len(_checked_products) >= _MOST_CHECKED_PRODUCTS:
            _checked_products.clear()
        _checked_products[kind] = find_backend(backend).prepare(x.shape, features, x.dtype, x.device)
    return y


def _fake(
    x: Tensor, packed: Sequence[Tensor], features: int, columns: int, backend: str, bias: Tensor | None = None
) -> Tensor:
    return ops.fake_linear(x, packed, (features, columns), backend, False, bias)


def _skip_dispatcher(op: Any) -> None:
    """The way through the dispatcher and back to Python takes longer than the launch, and does nothing for plain
    tensors. Calling an op calls its `_op`; if a later torch does not, the call is only slower.
    """
    dispatch = op._op

    def call(
        x: Tensor, packed: Sequence[Tensor], features: int, columns: int, backend: str, bias: Tensor | None = None
    ) -> Tensor:
        if type(x) is Tensor and type(packed[0]) is Tensor and not (x.is_neg() or is_watched()):
            return _run(x, packed, features, columns, backend, bias)
        return dispatch(x, packed, features, columns, backend, bias)

    op._op = call


_skip_dispatcher(linear)  # before the op is registered anywhere, since this changes its hash
_library.impl("semi_structured_inference", _run, "CompositeExplicitAutograd")
_library.impl("semi_structured_inference", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(linear, _fake, lib=_library)
