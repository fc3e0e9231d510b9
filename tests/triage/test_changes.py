"""Changes, conditions, keys and scopes, with a rule in place of the op. No worker starts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opcheck import OneOf, Size, Spec, Tensor
from opcheck.case import Case, Dense, Layout
from opcheck.checks.registry import BUILT_IN
from opcheck.inputs import edits
from opcheck.inputs.calls import calls
from opcheck.inputs.edits import admits, conformed
from opcheck.inputs.simplest import simplest_call
from opcheck.model.kinds import Family, Fatal, Raises, SkipKind, Wrong
from opcheck.model.outcome import Failed, Passed, Skipped
from opcheck.model.properties import Property
from opcheck.model.raised import Raised
from opcheck.triage.causes import key_of
from opcheck.triage.changes import changes
from opcheck.triage.conditions import conditions_of
from opcheck.triage.scopes import nearest_scope, scope_of
from opcheck.triage.shrink import shrink

m, n = Size("m", example=4), Size("n", example=16)
SPEC = Spec(print, args={"x": Tensor(m, n), "by": OneOf(1.0, 2.0)}, dtypes=[torch.float32, torch.float16])
DENSE, WRONG = BUILT_IN["dense"], Failed(Wrong.VALUES, "is wrong")


def case_of(kind="normal", dtype=None, layout="contiguous", by=1.0, **sizes):
    call = simplest_call(SPEC, {"m": 4, "n": 16} | sizes, dtype, kind)
    return Case("dense", (call.with_inputs({"x": call.tensors["x"].with_layout(Layout.named(layout, 2)), "by": by}),))


def running(fails):
    return lambda case: WRONG if fails(case.call.tensors["x"], case.call.inputs["by"]) else Passed()


def needed(case, fails):
    return conditions_of(SPEC, case, running(fails)(case), list(changes(SPEC, {}, case)), running(fails))


AWKWARD = case_of("nan", torch.float16, "transposed", 2.0, m=1, n=33)
RULES = {
    "layout": (lambda x, by: "transposed" in x.traits and by == 2, ["by is 2.0", "x is transposed"]),
    "by": (lambda x, by: by == 2 and x.dtype == torch.float16, ["by is 2.0", "the dtype is float16"]),
    "NaN": (lambda x, by: x.tensor().isnan().any(), ["x holds NaN"]),
    "size 1": (lambda x, by: x.shape[0] == 1, ["x.shape[0] is 1"]),
    "uneven size": (lambda x, by: x.shape[1] % 16, ["x.shape[1] is 33"]),
    "large size": (lambda x, by: x.shape[1] > 32, ["x.shape[1] is 33"]),
    "dtype": (lambda x, by: x.dtype == torch.float16, ["the dtype is float16"]),
    "every call": (lambda x, by: True, []),
}


@pytest.mark.parametrize("key", RULES)
def test_the_conditions_are_what_the_fault_needs_and_the_key_is_the_one_that_says_most(key):
    fails, phrases = RULES[key]
    conditions = needed(AWKWARD, fails)
    assert ([each.phrase for each in conditions], key_of(WRONG, conditions)) == (phrases, key)


def test_the_key_of_an_exception_is_its_place_whatever_it_says():
    def failure(size):
        try:
            torch.ones(size).view(7)
        except RuntimeError as error:
            return Failed(Raises.of(error), "raises", raised=Raised.of(error))

    assert key_of(failure(2), []) == key_of(failure(3), needed(AWKWARD, RULES["layout"][0]))
    assert "view(7)" in key_of(failure(2), [])


@given(call=calls(SPEC), key=st.sampled_from([*RULES]))
def test_a_shrunk_case_still_fails_and_passes_without_any_one_of_its_conditions(call, key):
    run, case = running(RULES[key][0]), Case("dense", (call,))
    if run(case) is WRONG:
        smallest = shrink(SPEC, BUILT_IN[case.check], case, lambda each: run(each) is WRONG)
        assert run(smallest) is WRONG and admits(SPEC, smallest.call)
        for condition in needed(smallest, RULES[key][0]):
            assert run(condition.undo(smallest)) is not WRONG, condition.phrase


@pytest.mark.parametrize(
    ("case", "scope"),
    [
        (case_of(), "example"),
        (case_of("large"), "values"),
        (case_of(n=5), "beyond"),
        (case_of(layout="padded"), "beyond"),
        (case_of(by=2.0), "beyond"),
        (case_of("nan"), "extreme"),
        (case_of("infinite"), "extreme"),
        (case_of(m=0), "extreme"),
        (case_of(m=65536, n=1), "extreme"),
        (case_of(m=1, n=151_936), "beyond"),
    ],
)
def test_the_scope_of_a_case(case, scope):
    assert scope_of(SPEC, DENSE, case) == scope


@pytest.mark.parametrize(
    ("fails", "scope"),
    [
        (lambda x, by: True, "example"),
        (lambda x, by: (x.tensor().abs() > 64).any(), "values"),
        (lambda x, by: x.shape[1] == 5, "beyond"),
        (lambda x, by: x.tensor().isnan().any(), "extreme"),
    ],
)
def test_a_finding_has_the_nearest_scope_in_which_it_shows(fails, scope):
    x = case_of("large", n=5).call.tensors["x"]
    values = x.tensor().index_fill(0, torch.tensor(0), torch.nan) if scope == "extreme" else x.tensor()
    case = Case("dense", (case_of(n=5).call.with_inputs({"x": x.with_values(values)}),))
    assert nearest_scope(SPEC, DENSE, [case], needed(case, fails), running(fails)) == scope


k = Size("k", example=16)
SORTED = Tensor(n, dtype=torch.int64, low=0, high=m, pattern="sorted")
KEEPING = Spec(
    print,
    args={"x": Tensor(m, n), "ends": SORTED, "block": OneOf(16, 32)},
    properties=[
        Property("ends", "sorted", {"ends": SORTED.but(pattern=None)}),
        Property("block", "a power of two", {"block": OneOf(16, 17)}),
        Property("ends", "as long as a row", {"ends": SORTED.but(k)}),
    ],
)


def keeps_every_property(call):
    ends = call.tensors["ends"].tensor()
    return (ends.diff() >= 0).all() and call.inputs["block"] in (16, 32) and len(ends) == call.tensors["x"].shape[1]


@given(calls(KEEPING))
def test_a_drawn_call_keeps_every_property(call):
    assert keeps_every_property(call)


@pytest.mark.parametrize("broken", KEEPING.properties, ids=lambda each: each.phrase)
@given(data=st.data())
def test_a_call_that_breaks_one_can_be_made_to_keep_it_with_its_other_arguments_as_they_are(broken, data):
    looser = KEEPING.without(broken)
    call = data.draw(calls(looser))
    kept = conformed(KEEPING, looser, call)
    assert keeps_every_property(kept) and kept.inputs["x"] == call.inputs["x"]


def test_a_size_is_no_condition_because_another_would_crop_the_values_that_matter():
    def fails(x, by):  # as the last of a few sequences is empty
        return bool(x.tensor()[-1].isnan().any() or x.shape[0] == 4)

    assert not [each for each in needed(case_of("nan", m=1), fails) if each.argument == "m"]


def test_changes_that_the_op_takes_only_together_are_one_condition():
    def run(case):
        changed = {name for name, size in SPEC.sizes.items() if case.call.sizes[name] != size.plain}
        return WRONG if changed == {"m", "n"} else Skipped("not built", SkipKind.NOT_BUILT) if changed else Passed()

    case = case_of(m=8, n=32)
    [condition] = conditions_of(SPEC, case, WRONG, list(changes(SPEC, {}, case)), run)
    assert condition.phrase == "x.shape[0] is 8 and x.shape[1] is 32"


@pytest.mark.parametrize(
    ("text", "has_a_place"), [("invalid configuration argument", True), ("an illegal memory access", False)]
)
def test_only_a_launch_fails_where_its_error_is_raised(text, has_a_place):
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError(f"CUDA error: {text}")
    failed = Failed(Fatal.DEVICE_ERROR, text, raised=Raised.of(caught.value))
    assert key_of(failed, []).startswith("raises at") == has_a_place != failed.ends_the_worker


@pytest.mark.parametrize("name", Family)
def test_an_argument_may_have_the_name_of_a_family(name):
    spec = Spec(print, args={"x": Tensor(n), str(name): OneOf(1, 2)})
    case = Case("dense", (simplest_call(spec).with_inputs({name: 2}),))

    def run(each):
        return WRONG if each.call.inputs[name] == 2 else Passed()

    found = conditions_of(spec, case, WRONG, list(changes(spec, {}, case)), run)
    assert [each.phrase for each in found] == [f"{name} is 2"]


@pytest.mark.parametrize(
    ("pattern", "given", "filled"),
    [("offsets", [0, 0, 5, 5], [0, 1, 4, 5]), ("lengths", [0, 5, 0], [1, 3, 1]), ("ends", [0, 5, 5], [1, 4, 5])],
)
def test_an_empty_segment_takes_an_element_of_the_longest(pattern, given, filled):
    param, tensor = Tensor(len(given), dtype=torch.int64, pattern=pattern, low=0, high=5), Dense.of(torch.tensor(given))
    changed = edits.without_empty_segments(param, tensor, {})
    assert changed.tensor().tolist() == filled and edits.without_empty_segments(param, changed, {}) is changed
