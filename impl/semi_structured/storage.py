"""The stored form. It is independent of devices and of the kernels' packing, so that either may change.

Checkpoints name `impl.semi_structured.storage.rebuild`: it must keep that name, and read every version ever written.

Version 1 is a dict. For the (N, K) matrix whose rows are 2:4, `values` is (N, K/2), and `positions` is uint8
(N, ceil(K/8)) with four bits a group, as in `format.compress`. A float8 back end adds `scale`, float32 (N,), and
the `dtype` that the weight stands in for. The other keys describe the wrapper.
"""

import copyreg
from typing import Any

import torch
from torch import Tensor

from impl.semi_structured.backends import find_backend
from impl.semi_structured.format import check_dtype, split_nibbles
from impl.semi_structured.tensor import SemiStructuredTensor, register

VERSION = 1


def stored_form(tensor: SemiStructuredTensor) -> dict[str, Any]:
    packed, (rows, columns), backend = tensor.operands()
    return {
        "version": VERSION,
        **find_backend(backend).to_stored(packed, (rows, columns), tensor.dtype),
        "dtype": tensor.dtype,
        "backend": backend,
        "transposed": tensor.transposed,
        "batch": tuple(tensor.shape[:-2]),
        "requires_grad": tensor.requires_grad,
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }


def rebuild(stored: dict[str, Any]) -> Any:
    """Packs the matrix anew, on the device that `torch.load` chose for its tensors."""
    if stored.get("version") != VERSION:
        raise ValueError(
            f"this 2:4 tensor was stored in format version {stored.get('version')!r}, "
            f"and this release reads up to version {VERSION}: upgrade opcheck"
        )
    tensor = assemble(stored, stored["backend"], stored.get("dtype", stored["values"].dtype), stored["transposed"])
    tensor = tensor.expand(*stored["batch"], *tensor.shape) if stored["batch"] else tensor
    if stored["parameter"]:
        return torch.nn.Parameter(tensor, stored["requires_grad"])
    return tensor.detach().requires_grad_(stored["requires_grad"])


def assemble(parts: dict[str, Tensor], backend: str, dtype: torch.dtype, transposed: bool) -> Tensor:
    """The matrix that the tensors of a stored form describe."""
    values, library = parts["values"], find_backend(backend)
    _check_parts(values, parts["positions"])
    packed, shape = library.from_stored(parts), (len(values), 2 * values.shape[1])
    try:
        library.check(packed, shape, dtype)
    except RuntimeError as error:
        raise ValueError(f"a stored 2:4 tensor is damaged: {error}") from None
    matrix = SemiStructuredTensor(packed, backend, False, dtype, shape)
    return matrix.t().detach() if transposed else matrix


def _check_parts(values: Tensor, positions: Tensor) -> None:
    check_dtype(values.dtype)
    is_matrix = values.dim() == 2 and values.shape[1] % 2 == 0
    if not is_matrix or positions.dtype != torch.uint8 or positions.shape != (len(values), -(-values.shape[1] // 4)):
        raise ValueError(
            f"a stored 2:4 tensor is damaged: values of shape {tuple(values.shape)} do not go with "
            f"{positions.dtype} positions of shape {tuple(positions.shape)}"
        )
    codes = split_nibbles(positions)
    if not codes.is_meta and (codes & 3 >= codes >> 2).any():  # which tensor cores leave undefined
        raise ValueError("a stored 2:4 tensor is damaged: the two positions of a group do not rise")


@register(SemiStructuredTensor.FUNCTIONS, Tensor.storage)
def _refuse_storage(self: SemiStructuredTensor) -> None:
    """safetensors asks for this before it writes anything, and takes a NotImplementedError for a meta tensor."""
    raise RuntimeError(
        "a 2:4 weight has no dense storage for save_pretrained or safetensors to write. Call "
        "impl.save_model(model, path) to save the model packed, or impl.densify(model) first to save it dense."
    )


copyreg.pickle(SemiStructuredTensor, lambda tensor: (rebuild, (stored_form(tensor),)))
torch.serialization.add_safe_globals([rebuild])
