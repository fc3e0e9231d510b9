"""Two accumulators take turns by a counter on the host, which a CUDA graph freezes."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


@triton.jit
def _accumulate(X, Total, N, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(Total, tl.sum((tl.load(X + at, at < N, 0.0) > 0).to(tl.int64)))


_state = {"calls": 0}


def _launch(x, total):
    if x.numel():
        _accumulate[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), total, x.numel(), 4096)
    return total.clone()


def broken(x):
    if "totals" not in _state:
        with torch.inference_mode(False):
            _state["totals"] = torch.zeros(2, dtype=torch.int64, device=x.device)
    _state["calls"] += 1
    turn = _state["calls"] % 2
    _state["totals"][1 - turn].zero_()
    return _launch(x, _state["totals"][turn])


def fixed(x):
    return _launch(x, torch.zeros((), dtype=torch.int64, device=x.device))


def reference(x):
    return (x > 0).sum()


def example():
    return (torch.randn(64, 512, device="cuda"),)


def prove(op):
    (x,) = example()
    op(x), op(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = op(x)
    graph.replay(), graph.replay()
    torch.testing.assert_close(y, reference(x))
