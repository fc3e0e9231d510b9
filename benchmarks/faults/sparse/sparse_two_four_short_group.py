"""Prunes each group of four to its two largest magnitudes, packs, and unpacks again. `broken` reads the two positions
back as the first and last non-zero; with one non-zero both name the same slot, and the value is counted twice."""

import torch

SOURCE = "pytorch/pytorch#103830"


def _first_and_last_nonzero(groups, top):
    used = torch.zeros_like(groups).scatter(2, top, groups.gather(2, top)).ne(0).int()
    return torch.stack([used.argmax(2), 3 - used.flip(2).argmax(2)], 2)


def _make(name, positions):
    @torch.library.custom_op(f"sparse_two_four_short_group::{name}", mutates_args=())
    def round_trip(x: torch.Tensor) -> torch.Tensor:
        groups = x.unflatten(1, (x.shape[1] // 4, 4))
        meta = positions(groups, groups.abs().argsort(dim=2, descending=True, stable=True)[..., :2])
        out = x.new_zeros(x.shape)
        out.view(groups.shape).scatter_add_(2, meta, groups.gather(2, meta))
        return out

    round_trip.register_fake(lambda x: x.new_empty(x.shape))
    round_trip.register_autograd(  # a format conversion: nothing flows back
        lambda ctx, grad: None, setup_context=lambda ctx, inputs, output: ctx.mark_non_differentiable(output)
    )
    return round_trip


broken = _make("broken", _first_and_last_nonzero)
fixed = _make("fixed", lambda groups, top: top.sort(2).values)


def reference(x):
    if x.dim() != 2 or x.shape[1] % 4 or x.isnan().any():
        raise ValueError("expected a matrix without NaN whose width is a multiple of four")
    x = x.detach()
    size = x.abs().reshape(x.numel() // 4, 4)
    mine, other = size[:, :, None], size[:, None, :]
    earlier = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    beaten_by = ((other > mine) | ((other == mine) & earlier)).sum(2)
    return torch.where(beaten_by.view(x.shape) < 2, x, 0)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x = torch.tensor([[0.0, 3.0, 0.0, 0.0, 1.0, 0.0, 2.0, 0.0]])
    torch.testing.assert_close(op(x), reference(x))
