"""Has Inductor's code call our product directly, into a buffer of Inductor's own.

Left to itself, Inductor calls a custom op through the dispatcher, and then checks the result's strides. With few rows
that takes longer than the launch. Only ops.py imports this file, and only once Inductor has been loaded.
"""

import functools
from collections.abc import Sequence
from typing import Any

from impl.compat import (
    ExternKernelOut,
    FixedLayout,
    TensorBox,
    convert_shape_to_inductor,
    fallback_handler,
    inductor_config,
    inductor_state,
    register_lowering,
)
from impl.semi_structured.epilogue import result_dtype

_NAME = "impl_linear_into"


class _DirectCall(ExternKernelOut):
    def codegen(self, wrapper: Any) -> None:
        # By its name, so that code from Inductor's cache finds it in any process.
        wrapper.add_import_once(f"from impl.semi_structured.ops import linear_into as {_NAME}")
        super().codegen(wrapper)


@functools.cache
def register(op: Any) -> None:
    through_the_dispatcher = fallback_handler(op, add_to_fallback_set=False)

    def lower(*arguments: Any, **options: Any) -> Any:
        writes_python = not (inductor_state.graph.cpp_wrapper or inductor_config.fx_wrapper)
        return (_direct_call if writes_python else through_the_dispatcher)(*arguments, **options)

    register_lowering(op, type_promotion_kind=None)(lower)


def _direct_call(
    x: Any,
    packed: Sequence[Any],
    shape: Sequence[Any],
    backend: str,
    transposed: bool = False,
    bias: Any = None,
    activation: str | None = None,
    alpha: float = 1.0,
) -> Any:
    tensors = [x, *packed] if bias is None else [x, *packed, bias]
    inputs = [ExternKernelOut.require_contiguous(ExternKernelOut.realize_input(tensor)) for tensor in tensors]
    sizes = [*x.get_size()[:-1], *convert_shape_to_inductor([shape[1] if transposed else shape[0]])]
    layout = FixedLayout(x.get_device(), result_dtype(x.get_dtype()), sizes)
    options = backend, transposed, bias is not None, activation, alpha
    return TensorBox.create(_DirectCall(layout, inputs, kwargs={"options": options}, python_kernel_name=_NAME))
