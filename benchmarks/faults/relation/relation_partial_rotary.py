"""In-place NeoX rotary embedding, whose rotary width is that of cos_sin_cache. `broken` pairs lane i with lane i +
head_dim / 2 and not i + rotary_dim / 2. Trigger: a cache narrower than the head (partial rotary, as in Phi, GLM and
GPT-NeoX)."""

import torch
from torch import Tensor


def _kernel(positions, query, cos_sin_cache, bug):
    assert query.dim() == 3 and query.is_contiguous() and query.is_floating_point() and cos_sin_cache.dim() == 2
    assert positions.dtype == torch.int64 and positions.shape == query.shape[:1]
    D, R = query.shape[2], cos_sin_cache.shape[1]
    assert 0 < R <= D and R % 2 == 0 and bool(((positions >= 0) & (positions < len(cos_sin_cache))).all())
    half, partner = R // 2, (D if bug else R) // 2
    for t in range(0, len(query), 16):
        cs, tile = cos_sin_cache[positions[t : t + 16], None].float(), query[t : t + 16]
        c, s, a, b = (
            cs[..., :half],
            cs[..., half:],
            tile[..., :half].float(),
            tile[..., partner : partner + half].float(),
        )
        tile[..., :half], tile[..., partner : partner + half] = a * c - b * s, b * c + a * s


@torch.library.custom_op("b_relation_partial_rotary::broken", mutates_args=("query",))
def broken(positions: Tensor, query: Tensor, cos_sin_cache: Tensor) -> None:
    return _kernel(positions, query, cos_sin_cache, bug=True)


@torch.library.custom_op("b_relation_partial_rotary::fixed", mutates_args=("query",))
def fixed(positions: Tensor, query: Tensor, cos_sin_cache: Tensor) -> None:
    return _kernel(positions, query, cos_sin_cache, bug=False)


@broken.register_fake
@fixed.register_fake
def _(positions, query, cos_sin_cache):
    return None


def reference(positions, query, cos_sin_cache):
    R = cos_sin_cache.shape[1]
    (c, s), (a, b) = cos_sin_cache[positions, None].float().chunk(2, -1), query[..., :R].float().chunk(2, -1)
    query[..., :R] = torch.cat([a * c - b * s, b * c + a * s], -1)


def example(rotary_dim=128):
    angle = torch.arange(512.0)[:, None] * 10000 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
    return (
        torch.randint(512, (40,)),
        torch.randn(40, 8, 128).bfloat16(),
        torch.cat([angle.cos(), angle.sin()], 1).bfloat16(),
    )


def prove(op):
    pos, got, cache = example(64)
    want = got.clone()
    op(pos, got, cache), reference(pos, want, cache)
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)
