"""The stored form. It is independent of devices and of the kernels' packing, so that either may change.

Checkpoints name `impl.semi_structured.storage.rebuild`: it must keep that name, and read every version ever written.

Version 1 is a dict. For the (N, K) matrix whose rows are 2:4, `values` is (N, K/2), and `positions` is uint8
(N, ceil(K/8)) with four bits a group, as in `format.compress`. The other keys describe the wrapper.
"""

from typing import Any

import torch

from impl.semi_structured import ops
from impl.semi_structured.backends import find_backend
from impl.semi_structured.format import check_dtype, compress, expand, join_nibbles, split_nibbles
from impl.semi_structured.tensor import SemiStructuredTensor

VERSION = 1


def stored_form(tensor: SemiStructuredTensor) -> dict[str, Any]:
    values, positions = compress(ops.unpack(*tensor.operands(), tensor.dtype))
    return {
        "version": VERSION,
        "values": values,
        "positions": join_nibbles(positions),
        "backend": tensor.backend,
        "transposed": tensor.transposed,
        "batch": tuple(tensor.shape[:-2]),
        "requires_grad": tensor.requires_grad,
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }


def rebuild(stored: dict[str, Any]) -> torch.Tensor:
    """Packs the matrix anew, on the device that `torch.load` chose for its tensors."""
    if stored.get("version") != VERSION:
        raise ValueError(
            f"this 2:4 tensor was stored in format version {stored.get('version')!r}, "
            f"and this release reads up to version {VERSION}: upgrade opcheck"
        )
    values, positions, backend = stored["values"], stored["positions"], stored["backend"]
    _check_sizes(values, positions)
    dense = expand(values, split_nibbles(positions)[:, : values.shape[1] // 2])
    tensor: torch.Tensor = SemiStructuredTensor(
        find_backend(backend).pack(dense), backend, False, dense.dtype, dense.shape
    )
    if stored["transposed"]:
        tensor = tensor.t()
    tensor = tensor.expand(*stored["batch"], *tensor.shape) if stored["batch"] else tensor
    if stored["parameter"]:
        return torch.nn.Parameter(tensor, stored["requires_grad"])
    return tensor.detach().requires_grad_(stored["requires_grad"])


def _check_sizes(values: torch.Tensor, positions: torch.Tensor) -> None:
    check_dtype(values.dtype)
    is_matrix = values.dim() == 2 and values.shape[1] % 2 == 0
    if not is_matrix or positions.dtype != torch.uint8 or positions.shape != (len(values), -(-values.shape[1] // 4)):
        raise ValueError(
            f"a stored 2:4 tensor is damaged: values of shape {tuple(values.shape)} do not go with "
            f"{positions.dtype} positions of shape {tuple(positions.shape)}"
        )


torch.serialization.add_safe_globals([rebuild])
