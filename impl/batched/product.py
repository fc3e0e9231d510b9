"""The public `bmm`."""

import torch
from torch import Tensor

from impl import compat
from impl.batched import cuda, ops
from impl.batched.blocks import cuda as blocks_cuda
from impl.batched.blocks import ops as blocks_ops
from impl.batched.operands import Batched, BatchedBSR, BatchedCOO, BatchedCSR, traceable
from impl.dispatch import is_inside_compile, is_plain_cuda_call, refuse_tangents


def bmm(sparse: Tensor | Batched, dense: Tensor, *, deterministic: bool = False) -> Tensor:
    """(B, M, K) sparse times (B, K, N) dense gives a contiguous (B, M, N), differentiable in both operands.

    On CUDA the entries of an uncoalesced row are added in an order that varies, as they are for the gradient of
    `dense`. `deterministic=True` or `torch.use_deterministic_algorithms(True)` fixes the order, at the cost of a sort.
    A BSR product and its gradients always have a fixed order.

    Examples:
        >>> impl.bmm(torch.eye(2)[None].to_sparse(), torch.tensor([[[3.0], [4.0]]])).tolist()
        [[[3.0], [4.0]]]
    """
    if isinstance(sparse, (BatchedCOO, BatchedCSR, BatchedBSR)):
        return _multiply(sparse, dense, deterministic)
    run = torch.compiler.disable(_multiply_native) if is_inside_compile() else _multiply_native
    return run(sparse, dense, deterministic)


def _multiply_native(sparse: Tensor, dense: Tensor, deterministic: bool) -> Tensor:
    """No graph can hold this operand."""
    return _multiply(traceable(sparse), dense, deterministic)


def _multiply(sparse: Batched, dense: Tensor, deterministic: bool) -> Tensor:
    if not isinstance(dense, Tensor) or dense.layout is not torch.strided:
        raise TypeError(f"bmm: the second operand must be a dense tensor, got {getattr(dense, 'layout', type(dense))}")
    values, shape, dense_shape = sparse.values, sparse.shape, dense.shape
    if len(shape) != 3 or len(dense_shape) != 3 or shape[0] != dense_shape[0] or shape[2] != dense_shape[1]:
        raise ValueError(f"bmm: expected shapes (B, M, K) and (B, K, N), got {tuple(shape)} and {tuple(dense_shape)}")
    refuse_tangents("bmm", values, dense)
    if compat.is_any_autocast_enabled():
        values, dense = _autocast(values), _autocast(dense)

    if isinstance(sparse, BatchedCOO):
        run = cuda.bmm_coo if is_plain_cuda_call(sparse.indices, values, dense) else ops.bmm_coo
        return run(sparse.indices, values, dense, shape[1], sparse.coalesced, deterministic)
    tensors = sparse.crow_indices, sparse.col_indices, values, dense
    if isinstance(sparse, BatchedBSR):
        return (blocks_cuda.bmm_bsr if is_plain_cuda_call(*tensors) else blocks_ops.bmm_bsr)(*tensors, shape[1])
    return (cuda.bmm_csr if is_plain_cuda_call(*tensors) else ops.bmm_csr)(*tensors, shape[1], deterministic)


def _autocast(tensor: Tensor) -> Tensor:
    """What autocast does to an operand of `torch.bmm`."""
    device = tensor.device.type
    eligible = device in ("cpu", "cuda") and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible and torch.is_autocast_enabled(device) else tensor
