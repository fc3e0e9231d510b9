"""Judging a mutant without opcheck: `assert_close` on the example, and a differential run against the original."""

import contextlib
import itertools
import operator
from dataclasses import dataclass, field

import torch
from interpreter import StrayWrite, checking_bounds
from torch.utils._pytree import tree_leaves
from triton.runtime import Autotuner, KernelInterface

MARGIN = 4096  # elements of NaN before and after each float input
ROUNDING = {torch.float32: 2e-5, torch.float16: 4e-3}  # a smaller share of the largest element is no change
LAYOUTS = ("contiguous", "padded rows", "every other", "reversed axes")
VALUES = {
    "normal": lambda x: x,
    "large": lambda x: 30 * x,
    "small": lambda x: x / 1000,
    "negative": lambda x: x - 20,
    "ties and zeros": torch.round,
}


@dataclass
class Call:
    sizes: tuple[int, ...]
    kwargs: dict = field(default_factory=dict)
    layout: str = "contiguous"  # of the incoming gradients too
    values: str = "normal"
    dtype: torch.dtype = torch.float32
    config: int = 0  # of each autotuner

    def __str__(self):
        return f"{self.sizes} {self.kwargs or ''} {self.layout}, {self.values}, {self.dtype}, config {self.config}"

    def args(self, subject, device):
        torch.manual_seed(0)
        args = subject.args(lambda *shape: VALUES[self.values](torch.randn(shape)).to(self.dtype), *self.sizes)
        return [each.to(device) if torch.is_tensor(each) else each for each in args]


def calls_of(subject):
    """The example first. Then every size with every option, and the other traits on an uneven size and the largest."""
    calls = [Call(sizes, kwargs) for sizes in subject.sizes for kwargs in subject.options]
    uneven, largest, usual = subject.sizes[1], subject.sizes[-1], subject.options[0]
    calls += [Call(uneven, kwargs, layout) for layout in LAYOUTS[1:] for kwargs in subject.options]
    calls += [Call(sizes, usual, values=values) for values in [*VALUES][1:] for sizes in (uneven, largest)]
    calls += [Call(uneven, usual, values=values, dtype=torch.float16) for values in ("normal", "large")]
    return [*calls, Call(largest, usual, LAYOUTS[1], dtype=torch.float16), Call(uneven, usual, config=-1)]


def laid_out(tensor, layout):
    """A copy with those strides, with NaN in its gaps and around it."""
    if layout == "reversed axes":
        axes = [*reversed(range(tensor.dim()))]
        return laid_out(tensor.permute(axes), "contiguous").permute(axes)
    *rows, width = tensor.shape
    step, padding = 1 + (layout == "every other"), 3 * (layout == "padded rows")
    shape = torch.Size([*rows, step * width + padding])
    buffer = tensor.new_full((shape.numel() + 2 * MARGIN,), torch.nan if tensor.is_floating_point() else 0)
    return buffer[MARGIN:-MARGIN].view(shape)[..., : step * width : step].copy_(tensor).detach()


def results(function, subject, call, device):
    """The outputs with the arguments afterwards, and the gradients."""
    args = [laid_out(each, call.layout) if torch.is_tensor(each) else each for each in call.args(subject, device)]
    tensors = [each for each in args if torch.is_tensor(each)]
    leaves = [each.requires_grad_() for each in tensors if subject.has_backward and each.is_floating_point()]
    outputs = [each for each in tree_leaves(function(*args, **call.kwargs)) if each is not None]
    incoming = laid_out(torch.randn(outputs[0].shape).to(outputs[0]), call.layout)
    gradients = torch.autograd.grad(outputs[0], leaves, incoming) if leaves else ()
    return [[each.detach().cpu().clone() for each in group] for group in ([*outputs, *tensors], gradients)]


@contextlib.contextmanager
def one_config(module, index):
    kernels = [each for each in vars(module).values() if isinstance(each, KernelInterface)]
    tuners = [(k, k.configs) for each in kernels for k in (each, each.fn) if isinstance(k, Autotuner)]
    for tuner, configs in tuners:
        tuner.configs = [configs[index]]
    try:
        yield
    finally:
        for tuner, configs in tuners:
            tuner.configs = configs


def outcome(module, subject, call, device):
    """The results or why there are none, and whether a read strayed. On a GPU an access shows only by its effects."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills `torch.empty` with NaN
    op, bounds = operator.attrgetter(subject.op)(module), checking_bounds if device == "cpu" else contextlib.nullcontext
    try:
        with one_config(module, call.config), bounds() as stray_reads:
            return [*itertools.chain(*results(op, subject, call, device))], bool(stray_reads)
    except StrayWrite:
        return "stray write", False
    except Exception:
        return "raises", False


def sound_results(module, subject, device):
    """One entry for each call, which is None where the original itself goes wrong."""
    outcomes = [outcome(module, subject, call, device) for call in calls_of(subject)]
    return [None if strayed or isinstance(got, str) else got for got, strayed in outcomes]


def differs(got, expected, dtype):
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return True
    got, expected = got.double(), expected.double()
    bound = ROUNDING[dtype] * expected.nan_to_num(0, 0, 0).abs().max().item()
    return not torch.isclose(got, expected, rtol=0, atol=bound)[expected.isfinite()].all()


def first_change(module, subject, device, originals):
    """How the mutant departs from the original's `sound_results`, and on which call.

    A "stray read" changes no result, even of NaN. It faults only where the memory happens to be unmapped.
    """
    mildest = "no", ""
    for call, expected in zip(calls_of(subject), originals):
        if expected is None:
            continue
        got, strayed = outcome(module, subject, call, device)
        if isinstance(got, str):
            return got, str(call)
        if len(got) != len(expected) or any(differs(a, b, call.dtype) for a, b in zip(got, expected)):
            return "values", str(call)
        if strayed:
            mildest = "stray read", str(call)
    return mildest


def assert_close(module, subject, device):
    """What a usual test makes of the example: "raises", a difference in "outputs" or "gradients", or "passes"."""
    example = calls_of(subject)[0]
    expected = results(subject.reference, subject, example, device)
    try:
        with one_config(module, 0):
            got = results(operator.attrgetter(subject.op)(module), subject, example, device)
    except Exception:
        return "raises"
    for name, *pair in zip(("outputs", "gradients"), got, expected):
        try:
            torch.testing.assert_close(*pair)
        except AssertionError:
            return name
    return "passes"
