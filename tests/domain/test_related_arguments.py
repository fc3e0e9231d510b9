"""What a written spec can say about how its arguments depend on each other."""

import itertools

import pytest
import torch

import opcheck
from opcheck import Computed, Size, Spec, Tensor, UsageError, ceil_div
from opcheck.engine import Settings, run_spec
from opcheck.inputs.calls import sample
from opcheck.inputs.corners import corners
from opcheck.source.targets import load

n, m = Size("n"), Size("m", min=1)
k = Size("k", min=1, max=n)


def drawn(**args):
    spec = Spec(torch.clone, args=args)
    calls = itertools.chain(corners(spec, 0), itertools.islice(sample(spec, 0), 60))
    return [spec.inputs(call) for call in calls]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (n // 8, lambda n, m: n // 8),
        (ceil_div(n, 8), lambda n, m: (n + 7) // 8),
        (-(-n // 8), lambda n, m: (n + 7) // 8),
        ((n + 7) // 8 * 8, lambda n, m: (n + 7) // 8 * 8),
        (ceil_div(n, m), lambda n, m: (n + m - 1) // m),
        (n + 2 * m, lambda n, m: n + 2 * m),
        ((n + 1) * m - n, lambda n, m: (n + 1) * m - n),
    ],
)
def test_a_formula_gives_its_value_and_loads_again_as_it_was(formula, expected, project):
    for sizes in ({"n": 0, "m": 1}, {"n": 17, "m": 3}, {"n": 64, "m": 8}):
        assert formula.value(sizes) == expected(**sizes)
    spec = Spec(torch.clone, args={"x": Tensor(n, m), "count": formula})
    (project / "printed.py").write_text(opcheck.Report([opcheck.report.report.Run(spec, "cpu", 0)]).spec_source())
    assert load("printed.py")[0].params["count"].value({"n": 17, "m": 3}) == expected(17, 3)


def test_a_size_stays_within_another():
    pairs = {(len(inputs["x"]), inputs["k"]) for inputs in drawn(x=Tensor(n), k=k)}
    assert all(1 <= count <= size for size, count in pairs if size) and len(pairs) > 10


def test_a_call_in_which_the_bounds_leave_no_size_is_outside_the_domain():
    spec = Spec(lambda x, k: x.topk(k)[0], lambda x, k: x.sort(descending=True)[0][:k], args={"x": Tensor(n), "k": k})
    run = run_spec(spec, Settings(max_examples=30, checks=["dense"]))
    assert run.ok and "the other sizes leave no value for k" in run.tallies["dense"].skips


def test_a_computed_bound_holds():
    for inputs in drawn(
        start=Tensor(n, dtype=torch.int64), end=Tensor(n, dtype=torch.int64, low=Computed(lambda start: start))
    ):
        assert (inputs["end"] >= inputs["start"]).all()


def first(x, longest):
    return x[: min(longest, 3)]


def test_a_computed_argument_follows_through_shrinking_and_into_the_script(python):
    args = {"x": Tensor(n), "longest": Computed(lambda x: len(x))}
    run = run_spec(Spec(first, lambda x, longest: x[:longest], args=args), Settings(max_examples=5, checks=["dense"]))
    (finding,) = run.findings
    assert (len(finding.args[0]), finding.args[1]) == (4, 4)
    assert "AssertionError" in python(finding.script).stderr


def test_wrong_relations_name_their_cause():
    with pytest.raises(UsageError, match=r"'offset'\. Did you mean 'offsets'"):
        Spec(torch.clone, args={"offsets": Tensor(n), "longest": Computed(lambda offset: 0)})
    with pytest.raises(UsageError, match="ceil_div"):
        n / 8
    with pytest.raises(UsageError, match="divided by 0"):
        n // 0
