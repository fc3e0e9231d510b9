"""Prunes a weight to 2:4 so that its layer's output changes little, by the method of SparseGPT.

With H = X^T X over the layer's inputs X, changing a row of the weight by d costs d H d^T in squared error. We prune a
group of four columns at a time, and have the columns that are still to come make up for it.
"""

import itertools

import torch
from torch import Tensor

from impl.dispatch import without_autocast

_DAMPING = 0.1  # added to each feature's own square sum, against overfitting the calibration data
_DEAD_FEATURE = 1e-3  # of the mean square sum; it keeps H invertible where a feature is always zero
_REFITTING_STEPS = 8
_LAZY_COLUMNS = 128  # the columns beyond these get their updates at once, in one large product
_SLAB_ENTRIES = 1 << 27  # rows are independent, so this bounds the working memory
_PAIRS = list(itertools.combinations(range(4), 2))


def prune_with_hessian(weight: Tensor, hessian: Tensor) -> Tensor:
    """A 2:4 matrix to stand in for the (N, K) `weight`, given the (K, K) `hessian` of its inputs."""
    if not weight.is_floating_point():
        raise ValueError(f"calibration needs a floating-point weight, got {weight.dtype}")
    if not hessian.isfinite().all():
        raise ValueError("its inputs on the calibration batches hold NaN or infinity, or their squares overflow")
    if not weight.numel():
        return weight
    with without_autocast(weight.device):
        order = _strongest_groups_first(hessian)
        hessian = _damped(hessian[order[:, None], order])
        factor, pruned = _inverse_factor(hessian), torch.empty_like(weight)
        step = max(1, _SLAB_ENTRIES // weight.shape[1])
        for start in range(0, len(weight), step):
            dense = weight[start : start + step, order].to(hessian.dtype)
            sparse = _refitted(*_eliminate(dense, factor), dense, hessian)
            pruned[start : start + step, order] = sparse.to(weight.dtype)
    if not pruned.isfinite().all():
        raise ValueError("its weight holds NaN or infinity, or overflows once it is pruned")
    return pruned


def _strongest_groups_first(hessian: Tensor) -> Tensor:
    """An order of the columns. The early ones leave the most others to make up for them."""
    groups = hessian.diagonal().reshape(-1, 4).sum(1).argsort(descending=True, stable=True)
    return (4 * groups[:, None] + torch.arange(4, device=groups.device)).flatten()


def _damped(hessian: Tensor) -> Tensor:
    hessian = hessian / hessian.diagonal().mean().clamp(min=torch.finfo(hessian.dtype).tiny)
    hessian.diagonal().add_(_DAMPING * (hessian.diagonal() + _DEAD_FEATURE))
    return hessian


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper triangular U with U^T U = H^-1. Its corner from any column on is that of those columns alone."""
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


def _eliminate(dense: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The pruned weight, and which of its entries are kept.

    Subtracting e U from a row costs |e|^2, and leaves the columns before e's alone. So for each group and each of
    its six pairs we take the shortest e that zeroes the pair, and each row takes its cheapest pair.
    """
    rows, columns = dense.shape
    selectors = torch.eye(4, dtype=factor.dtype, device=factor.device)[torch.tensor(_PAIRS)]  # (6, 2, 4)
    to_errors = _error_maps(factor, selectors)
    weight, choices = dense.t().clone(memory_format=torch.contiguous_format), []  # a group is then contiguous
    for start in range(0, columns, _LAZY_COLUMNS):
        stop, errors = min(start + _LAZY_COLUMNS, columns), []
        for first in range(start, stop, 4):
            candidates = (to_errors[first // 4] @ weight[first : first + 4]).view(len(_PAIRS), 4, rows)
            choices.append(candidates.square().sum(1).min(0).indices)
            errors.append(candidates.gather(0, choices[-1].expand(1, 4, rows))[0])
            weight[first:stop].addmm_(factor[first : first + 4, first:stop].t(), errors[-1], alpha=-1)
        weight[stop:].addmm_(factor[start:stop, stop:].t(), torch.cat(errors), alpha=-1)
    kept = (selectors.sum(1) == 0)[torch.stack(choices, dim=1)].flatten(1)
    return weight.t().contiguous() * kept, kept


def _error_maps(factor: Tensor, selectors: Tensor) -> Tensor:
    """For each group, the (6 * 4, 4) matrix that takes its entries to the e of each pair."""
    corners = factor.unflatten(0, (-1, 4)).unflatten(2, (-1, 4)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    effects = (selectors @ corners.mT[:, None]).double()  # of e on the pair: (groups, 6, 2, 4)
    return (effects.mT @ torch.linalg.inv(effects @ effects.mT) @ selectors.double()).to(factor.dtype).flatten(1, 2)


def _refitted(sparse: Tensor, kept: Tensor, dense: Tensor, hessian: Tensor) -> Tensor:
    """Lets the early columns make up for the late ones too, by preconditioned conjugate gradients on each row."""
    tiny = torch.finfo(dense.dtype).tiny
    residual = (dense - sparse) @ hessian * kept
    direction, last_size = torch.zeros_like(dense), torch.ones_like(dense[:, :1])
    for _ in range(_REFITTING_STEPS):
        scaled = residual / hessian.diagonal()
        size = (residual * scaled).sum(1, keepdim=True)
        direction = scaled + size / last_size.clamp(min=tiny) * direction
        response = direction @ hessian * kept
        length = size / (direction * response).sum(1, keepdim=True).clamp(min=tiny)
        sparse, residual, last_size = sparse + length * direction, residual - length * response, size
    return sparse
