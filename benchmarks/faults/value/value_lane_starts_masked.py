"""Log-sum-exp of each row, online in 128 lanes when the row is longer than that. `broken` subtracts a lane's running
peak even while it is -inf, so a long row with -inf among its first 128 entries gives NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None  # model-written, after no particular report
LANES = 128


def _finite(peak):
    return peak.where(peak.isfinite(), 0.0)


def _make(name, lane_origin):
    @torch.library.custom_op(f"value_lane_starts_masked::{name}", mutates_args=())
    def logsumexp(x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[:-1])
        rows = torch.atleast_1d(x).double()
        if rows.shape[-1] <= LANES:
            return out.copy_(rows.logsumexp(-1))
        peak, mass = rows.new_full((*out.shape, LANES), -torch.inf), 0.0
        for tile in F.pad(rows, (0, -rows.shape[-1] % LANES), value=-torch.inf).split(LANES, -1):
            top = torch.maximum(peak, tile)
            origin = lane_origin(top)
            peak, mass = top, mass * (peak - origin).exp() + (tile - origin).exp()
        origin = _finite(peak.amax(-1, keepdim=True))
        return out.copy_((mass * (peak - origin).exp()).sum(-1).log() + origin[..., 0])

    logsumexp.register_fake(lambda x: x.new_empty(x.shape[:-1]))
    return lambda x: logsumexp(x) if x.is_floating_point() else x.logsumexp(-1)


broken = _make("broken", lambda peak: peak.where(peak != torch.inf, 0.0))
fixed = _make("fixed", _finite)


def reference(x):
    return x.logsumexp(-1)


def example():
    return (torch.randn(8, 64),)


def prove(op):
    x = torch.zeros(1, 130)
    x[0, 5] = -torch.inf
    torch.testing.assert_close(op(x), reference(x))
