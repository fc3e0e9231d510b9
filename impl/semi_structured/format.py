"""The 2:4 pattern itself: along each row, every group of four entries holds at most two non-zeros."""

import torch
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn
DTYPES = (torch.float16, torch.bfloat16, torch.int8, torch.float32, torch.float64, FLOAT8)
SCALED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # what a float8 product can give, and stand in for
LEADING_PAIR = 0b0100  # the positions code of a group that keeps its entries 0 and 1


def prune_2_4(dense: Tensor) -> Tensor:
    """A copy of `dense` that keeps the two largest magnitudes of each four along the last dimension.

    Among equals the earlier entry stays. A NaN counts as the largest, so pruning never hides one.

    Examples:
        >>> impl.prune_2_4(torch.tensor([[1.0, -4.0, 2.0, 3.0]]))
        tensor([[ 0., -4.,  0.,  3.]])
    """
    _check_groups(dense, "prune_2_4")
    if dense.dtype == FLOAT8:  # which has few of torch's ops
        return prune_2_4(dense.half()).to(FLOAT8)
    groups = _groups(dense.detach())
    # A wider integer type, because the magnitude of int8's -128 does not fit in int8.
    magnitudes = (groups if dense.is_floating_point() or dense.is_complex() else groups.long()).abs()
    nans = magnitudes.isnan()
    beaten_by = torch.zeros_like(groups, dtype=torch.uint8)
    position = torch.arange(4, device=dense.device)
    for rival in range(4):
        rival_magnitude, rival_nan = magnitudes[..., rival, None], nans[..., rival, None]
        larger = (rival_magnitude > magnitudes) | (rival_nan & ~nans)
        equal = (rival_magnitude == magnitudes) | (rival_nan & nans)
        beaten_by += larger | (equal & (rival < position))
    return dense.masked_fill((beaten_by >= 2).flatten(-2), 0)


def check_weight(dense: Tensor) -> None:
    """Refuses what cannot be a 2:4 weight whatever its values."""
    _check_groups(dense, "a 2:4 weight")
    if dense.dim() != 2:
        raise ValueError(f"a 2:4 weight must be a 2-D matrix, got shape {tuple(dense.shape)}")
    check_dtype(dense.dtype)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"a 2:4 weight cannot have dtype {dtype}; the choices are {', '.join(map(str, DTYPES))}")


def check_pattern(dense: Tensor) -> None:
    if violation := pattern_violation(dense):
        raise ValueError(f"{violation}. impl.prune_2_4 makes a weight 2:4.")


def pattern_violation(dense: Tensor) -> str | None:
    """Says where a matrix is not 2:4. For a valid one, a single flag is all that leaves the device."""
    counts = _is_nonzero(_groups(dense)).sum(-1, dtype=torch.uint8)
    crowded = counts > 2
    if dense.is_meta or not crowded.any():
        return None
    row = int(crowded.any(1).byte().argmax())
    group = int(crowded[row].byte().argmax())
    return (
        f"the weight is not 2:4 sparse: row {row}, columns {4 * group} to {4 * group + 3} (group {group}) "
        f"hold {int(counts[row, group])} non-zeros, and at most 2 fit"
    )


def compress(dense: Tensor) -> tuple[Tensor, Tensor]:
    """(N, K) -> the kept values (N, K/2) and a code `first | second << 2` of their positions (N, K/4).

    The tensor cores need first < second, so a group with fewer than two non-zeros keeps zeros as well.
    """
    a, b, c, d = _groups(movable(dense)).unbind(-1)
    has_a, has_b, has_c, has_d = _is_nonzero(_groups(dense)).unbind(-1)
    first_is_c = has_c & has_d
    first_is_b = ~has_a & has_b & (has_c | has_d)
    first = torch.where(first_is_c, c, torch.where(first_is_b, b, a))
    second = torch.where(has_d, d, torch.where(has_c, c, b))
    positions = 2 * first_is_c.byte() + first_is_b.byte() + 4 * (1 + has_d.byte() + (has_c | has_d).byte())
    return torch.stack((first, second), dim=-1).flatten(-2).view(dense.dtype), positions


def expand(values: Tensor, positions: Tensor) -> Tensor:
    """The inverse of `compress`."""
    pairs, codes = movable(values).unflatten(-1, (positions.shape[-1], 2)), positions.unsqueeze(-1)
    place = torch.arange(4, dtype=torch.uint8, device=values.device)
    second = torch.where(codes >> 2 == place, pairs[..., 1:], 0)
    return torch.where(codes & 3 == place, pairs[..., :1], second).flatten(-2).view(values.dtype)


def quantize_rows(dense: Tensor) -> tuple[Tensor, Tensor]:
    """(..., K) -> e4m3 values, and float32 scales (..., 1) that take each row's largest magnitude to e4m3's."""
    wide = dense.float()
    largest = wide.abs().amax(-1, keepdim=True) if wide.shape[-1] else wide.new_zeros(*wide.shape[:-1], 1)
    scale = (largest * (1 / torch.finfo(FLOAT8).max)).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide / scale).to(FLOAT8), scale


def movable(tensor: Tensor) -> Tensor:
    """A view that torch can pad and select from on every device, which float8 is not."""
    return tensor.view(torch.uint8) if tensor.dtype == FLOAT8 else tensor


def join_nibbles(positions: Tensor) -> Tensor:
    """Two codes to a byte along each row, the earlier one in the low half."""
    positions = torch.nn.functional.pad(positions, (0, positions.shape[-1] % 2), value=LEADING_PAIR)
    return positions[..., 0::2] | positions[..., 1::2] << 4


def split_nibbles(joined: Tensor) -> Tensor:
    return torch.stack((joined & 15, joined >> 4), dim=-1).flatten(-2)


def _is_nonzero(dense: Tensor) -> Tensor:
    return (movable(dense) & 0x7F if dense.dtype == FLOAT8 else dense) != 0  # the mask drops the sign of a zero


def _groups(dense: Tensor) -> Tensor:
    return dense.unflatten(-1, (dense.shape[-1] // 4, 4))


def _check_groups(dense: Tensor, subject: str) -> None:
    if not isinstance(dense, Tensor):
        raise TypeError(f"{subject} needs a tensor, got {type(dense).__name__}")
    if dense.layout != torch.strided:
        raise ValueError(f"{subject} needs a dense tensor, got layout {dense.layout}")
    if dense.dim() == 0 or dense.shape[-1] % 4:
        raise ValueError(f"{subject} needs a last dimension that is a multiple of 4, got shape {tuple(dense.shape)}")
