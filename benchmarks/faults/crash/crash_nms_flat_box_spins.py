"""Non-maximum suppression of (x, y, width, height) boxes, as a keep mask. `broken` relies on the chosen box
suppressing itself. A box of zero area never does, nor does any box at threshold 1, and the loop never ends."""

import faulthandler
import multiprocessing
import resource

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _overlaps(boxes):
    corner, size = boxes.double()[:, :2], boxes.double()[:, 2:]
    far = corner + size
    common = (torch.minimum(far[:, None], far) - torch.maximum(corner[:, None], corner)).clamp(min=0).prod(-1)
    area = (far - corner).prod(-1)
    return common / (area[:, None] + area - common)


def _check(boxes, scores, threshold):
    _floats(boxes, scores)
    _require(scores.dim() == 1 and boxes.shape == (len(scores), 4), "expected (n, 4) and (n,)")
    _require(0 <= threshold <= 1 and (boxes[:, 2:] >= 0).all(), "negative size, or threshold outside [0, 1]")
    _require(boxes.isfinite().all() and not scores.isnan().any(), "boxes must be finite and scores ordered")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_crash_nms_flat_box_spins::{name}", mutates_args=())
    def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        _check(boxes, scores, threshold)
        suppresses = _overlaps(boxes) > threshold
        alive, keep = torch.ones(len(scores), dtype=torch.bool), torch.zeros(len(scores), dtype=torch.bool)
        while alive.any():
            candidates = alive.nonzero()[:, 0]
            best = candidates[scores[candidates].argmax()]
            keep[best] = True
            alive &= ~suppresses[best]
            if not faulty:
                alive[best] = False
        return keep

    nms.register_fake(lambda boxes, scores, threshold: scores.new_empty(scores.shape, dtype=torch.bool))
    return nms


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(boxes, scores, threshold):
    _check(boxes, scores, threshold)
    overlap, keep = _overlaps(boxes), torch.zeros(len(scores), dtype=torch.bool)
    for i in scores.argsort(descending=True, stable=True).tolist():
        keep[i] = not (overlap[i, keep] > threshold).any()
    return keep


def example():
    return torch.rand(12, 4) * 4 + 1, torch.rand(12), 0.5


def _survives(check):
    def run():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        check()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(10)
    if child.is_alive():
        child.kill()
        child.join()
        raise AssertionError("the call did not return")
    assert child.exitcode == 0, f"the call ended its process with status {child.exitcode}"


def prove(op):
    args = torch.tensor([[0.0, 0, 2, 2], [1, 1, 0, 3]]), torch.tensor([0.9, 0.4]), 0.5
    _survives(lambda: torch.testing.assert_close(op(*args), reference(*args)))
