"""The public `bmm`."""

import torch
from torch import Tensor

from impl.batched import ops
from impl.batched.operands import BatchedCOO, BatchedCSR, traceable


def bmm(sparse: Tensor | BatchedCOO | BatchedCSR, dense: Tensor, *, deterministic: bool = False) -> Tensor:
    """(B, M, K) sparse times (B, K, N) dense gives a contiguous (B, M, N), differentiable in both operands.

    On CUDA the entries of an uncoalesced row are added in an order that varies, as they are for the gradient of
    `dense`. `deterministic=True` or `torch.use_deterministic_algorithms(True)` fixes the order, at the cost of a sort.
    """
    if not isinstance(sparse, tuple):
        sparse = traceable(sparse)
    if not isinstance(dense, Tensor) or dense.layout is not torch.strided:
        raise TypeError(f"bmm: the second operand must be a dense tensor, got {getattr(dense, 'layout', type(dense))}")
    if not isinstance(sparse, (BatchedCOO, BatchedCSR)):
        raise TypeError(
            "bmm: got a plain tuple as the sparse operand; wrap its tensors in a BatchedCOO or a BatchedCSR"
        )

    values, shape, dense_shape = sparse.values, sparse.shape, dense.shape
    if len(shape) != 3 or len(dense_shape) != 3 or shape[0] != dense_shape[0] or shape[2] != dense_shape[1]:
        raise ValueError(f"bmm: expected shapes (B, M, K) and (B, K, N), got {tuple(shape)} and {tuple(dense_shape)}")
    if torch._C._is_any_autocast_enabled():
        values, dense = _autocast(values), _autocast(dense)

    arguments: tuple
    if isinstance(sparse, BatchedCOO):
        op, arguments = ops.bmm_coo, (sparse.indices, values, dense, shape[1], sparse.coalesced, deterministic)
    else:
        op, arguments = ops.bmm_csr, (sparse.crow_indices, sparse.col_indices, values, dense, shape[1], deterministic)

    if values.requires_grad or dense.requires_grad or torch.compiler.is_compiling():
        return op(*arguments)
    with torch._C._AutoDispatchBelowAutograd():  # that layer is Python, and small products are bound by the host
        return op(*arguments)


def _autocast(tensor: Tensor) -> Tensor:
    """What autocast does to an operand of `torch.bmm`."""
    device = tensor.device.type
    eligible = device in ("cpu", "cuda") and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible and torch.is_autocast_enabled(device) else tensor
