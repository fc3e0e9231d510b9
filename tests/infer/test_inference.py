"""What is learnt from one example, and what a wrong call is told."""

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck import OneOf, UsageError
from opcheck.source.targets import load


def inferred(function, *args, kwargs=None, with_reference=True, **options):
    reference = function if with_reference else None
    checks = ["dense", "memory"]
    return opcheck.check(function, args, kwargs, reference=reference, max_examples=4, checks=checks, **options).spec


def dims(spec, name):
    return spec.tensors[name].dims


def size_of(spec, name, dim):
    return dims(spec, name)[dim].factors[0]


@pytest.mark.parametrize("with_reference", [True, False])
def test_sizes_that_are_equal_by_chance_come_apart(with_reference):
    spec = inferred(lambda a, b: torch.mm(a, b), torch.randn(8, 8), torch.randn(8, 8), with_reference=with_reference)
    (m, k), (inner, n) = dims(spec, "a"), dims(spec, "b")
    assert k == inner
    assert len({m, k, n}) == 3


def test_sizes_in_a_ratio_or_a_distance_apart_move_together():
    def gated(x, gate):
        return x.unflatten(-1, (2, gate.shape[-1])).sum(-2) * gate

    spec = inferred(gated, torch.randn(3, 16), torch.randn(8))
    assert dims(spec, "x")[-1] == 2 * size_of(spec, "gate", -1)
    spec = inferred(lambda edges, w: torch.dot(edges.diff(), w), torch.randn(7), torch.randn(6))
    assert dims(spec, "edges")[-1] == size_of(spec, "w", -1) + 1


def test_divisibility_and_an_integer_that_is_a_size_are_kept():
    spec = inferred(
        lambda x, width: x.reshape(-1, width // 4, 4).sum(-1) + x.new_ones(width) @ x[0], torch.randn(3, 16), 16
    )
    assert size_of(spec, "x", -1).multiple_of == 4
    assert spec.params["width"] == dims(spec, "x")[-1]


@pytest.mark.parametrize("with_reference", [True, False])
def test_indices_stay_inside_the_table(with_reference):
    table, index = torch.randn(16, 4), torch.tensor([3, 9, 1])
    spec = inferred(lambda table, index: table.index_select(0, index), table, index, with_reference=with_reference)
    assert (spec.tensors["index"].low, spec.tensors["index"].high) == (0, size_of(spec, "table", 0) - 1)


def test_offsets_and_sortedness_are_kept():
    def segments(x, offsets):
        if offsets[0] != 0 or offsets[-1] != len(x) or (offsets.diff() < 0).any():
            raise ValueError("bad offsets")
        return F.pad(x.cumsum(0), (1, 0))[offsets].diff()

    def ranks(edges, x):
        if (edges.diff() < 0).any():
            raise ValueError("unsorted")
        return (edges < x[..., None]).sum(-1)

    spec = inferred(segments, torch.randn(12), torch.tensor([0, 3, 7, 12]), dtypes=[torch.float32])
    assert (spec.tensors["offsets"].pattern, spec.tensors["offsets"].high) == ("offsets", dims(spec, "x")[-1])
    assert inferred(ranks, torch.linspace(-1, 1, 9), torch.randn(5)).tensors["edges"].pattern == "sorted"


def test_nested_arguments_keywords_and_outputs():
    def mix(parts, *, weights, mode):
        if mode not in ("sum", "max"):
            raise ValueError(mode)
        stacked = torch.stack([part * weights["w"] for part in parts])
        return {"out": stacked.sum(0) if mode == "sum" else stacked.amax(0), "count": len(parts)}

    spec = inferred(mix, [torch.randn(4, 6), torch.randn(4, 6)], kwargs={"weights": {"w": 0.5}, "mode": "sum"})
    assert dims(spec, "parts[0]") == dims(spec, "parts[1]")
    assert spec.scalars["mode"] == OneOf("sum", "max")
    assert len(spec.scalars["weights['w']"].choices) > 3


def test_a_module_and_a_subclass_keep_their_sizes_and_the_report_says_so():
    import impl

    report = opcheck.check(torch.nn.Linear(16, 4), (torch.randn(3, 16),), max_examples=20)
    assert "Could not be varied: input.shape[-1]." in str(report)
    weight = impl.to_sparse_semi_structured(impl.prune_2_4(torch.randn(8, 16)))
    report = opcheck.check(lambda x, w: F.linear(x, w), (torch.randn(3, 16), weight), max_examples=20)
    assert "Could not be varied: x.shape[-1], w." in str(report)


def test_a_kernel_that_checks_nothing_is_not_given_mismatched_sizes():
    def add(a, b):
        raw = b.new_empty(0).set_(b.contiguous().untyped_storage())[b.contiguous().storage_offset() :]
        return a + F.pad(raw, (0, a.numel()))[: a.numel()].view(a.shape)

    spec = inferred(add, torch.randn(4, 8), torch.randn(4, 8), with_reference=False)
    assert dims(spec, "a")[-1] == dims(spec, "b")[-1]


def test_overrides_narrow_the_domain():
    options = {
        "dtypes": [torch.float64],
        "layouts": ["contiguous"],
        "sizes": {"x_1": {"multiple_of": 8}},
        "min_size": 2,
    }
    run = opcheck.check(lambda x, by: x * by + 1, (torch.randn(4, 16), 2.0), fixed=["by"], **options).runs[0]
    assert (set(run.coverage.dtypes), set(run.coverage.layouts)) == ({"float64"}, {"contiguous"})
    assert all(size % 8 == 0 for size in run.coverage.sizes["x_1"])
    assert min(map(min, run.coverage.sizes.values())) == 2
    assert run.spec.args["by"] == 2.0


def test_the_printed_spec_loads_as_the_same_spec(project):
    scale = torch.tensor(3.0)
    report = opcheck.check(lambda t, i: t[i] * scale, (torch.randn(9, 4), torch.tensor([2, 5, 1])), max_examples=10)
    (project / "printed.py").write_text(report.spec_source())
    (spec,) = load("printed.py")
    assert spec.params == report.spec.params
    assert spec.op(torch.ones(2), 1) == 3


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ((torch.ones(2, 3), torch.ones(2, 3)), {}, "the op raises on the example itself.*cannot be multiplied"),
        (torch.ones(2, 2), {}, r"write \(x,\)"),
        (None, {"reference": lambda a: a}, "signature"),
        (None, {"reference": lambda a, b: a.nope}, "the reference fails on the example.*nope"),
        (None, {"max_example": 3}, "Did you mean 'max_examples'"),
        (None, {"max_examples": 0}, "max_examples"),
        (None, {"layouts": ["transpose"]}, "Did you mean 'transposed'"),
        (None, {"skip": ["leaks"]}, "Did you mean 'leak'"),
        (None, {"sizes": {"z": (1, 8)}}, "or limits such as"),
        (None, {"mutated": True}, "expected a list"),
        (None, {"timeout": float("inf")}, "timeout"),
        (None, {"sizes": {"z": 3}}, "unknown size 'z'"),
    ],
)
def test_a_wrong_call_names_its_cause(args, options, cause):
    with pytest.raises(UsageError, match=cause):
        opcheck.check(torch.mm, (torch.ones(2, 2), torch.ones(2, 2)) if args is None else args, **options)


def test_a_run_that_checked_nothing_is_no_pass():
    report = opcheck.check(torch.neg, (torch.ones(2),), checks=["sparse"], raise_exception=False)
    assert not report.ok
    assert not report.findings
    with pytest.raises(UsageError, match="NOT CHECKED"):
        opcheck.check(torch.neg, (torch.ones(2),), checks=["sparse"])


@pytest.mark.slow
def test_a_reference_that_ignores_a_buffer_or_a_count_does_not_set_them_free():
    def add_into(a, b, out):
        out.copy_(a + b)

    x = torch.randn(4, 8)
    spec = opcheck.check(add_into, (x, x, torch.empty(4, 8)), reference=lambda a, b, out: a + b).spec
    assert dims(spec, "out") == dims(spec, "a")
    assert dims(spec, "a")[-1].factors
    spec = opcheck.check(lambda x, n: x[..., :n] * 2, (x, 8), reference=lambda x, n: x * 2).spec
    assert spec.params["n"] == dims(spec, "x")[-1]


@pytest.mark.slow
def test_a_buffer_that_already_holds_the_result_is_still_seen_to_be_written():
    def store(cache, slots, rows):
        cache[slots] = rows

    def reference(cache, slots, rows):
        cache.index_copy_(0, slots, rows)

    example = torch.zeros(16, 8), torch.tensor([3, 9, 4]), torch.randn(3, 8)
    store(*example)
    assert opcheck.check(store, example, reference=reference, max_examples=20).spec.mutated == ["cache"]


@pytest.mark.slow
def test_integers_grow_large_only_for_an_op_that_takes_large_ones():
    def check(op, reference):
        return opcheck.check(op, (counts, counts.flip(0)), reference=reference, checks=["dense"], raise_exception=False)

    counts = torch.randint(1000, (8, 16), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    assert check(lambda a, b: a.float() < b.float(), torch.lt).findings
    assert check(lambda a, b: (a + b).cumsum(-1, dtype=torch.int32).long(), lambda a, b: (a + b).cumsum(-1)).ok


@pytest.mark.slow
def test_float32_parameters_beside_a_half_input_are_drawn():
    def reference(x, weight, bias):
        assert x.dim() == 2 and weight.dtype == bias.dtype and weight.dtype in (x.dtype, torch.float32)
        return (x.double() * weight + bias).to(x.dtype)

    def op(x, weight, bias):
        return reference(x, weight, bias).to(weight.dtype)

    example = torch.randn(4, 8), torch.randn(8), torch.randn(8)
    report = opcheck.check(op, example, reference=reference, raise_exception=False)
    assert [finding.kind for finding in report.findings] == ["dtype"]


@pytest.mark.slow
def test_a_default_that_both_sides_use_is_varied():
    def op(x, negate=False, ignored=False, inplace=False):
        return x * (3 if ignored else 2) * (-1 if negate and x.is_contiguous() else 1)

    def reference(x, negate=False, ignored=False, inplace=False):
        return (x.mul_(2) if inplace else x * 2) * (-1 if negate else 1)

    report = opcheck.check(op, (torch.randn(4, 8),), reference=reference, raise_exception=False)
    assert list(report.spec.scalars) == ["negate"]
    assert ["negate is True" in finding.conditions for finding in report.findings] == [True]


def test_the_report_names_the_arguments_that_the_example_leaves_out():
    def scale(x, bias=None, by=2.0, *, negate=False, exact=True):
        return x * by

    report = opcheck.check(scale, (torch.randn(4), None), {"exact": True}, max_examples=5)
    assert "left out: the argument bias" in str(report) and report.spec.unshared == ("by", "negate")


def test_an_integer_example_and_a_float_one_get_a_search_each():
    integers, floats = torch.randperm(200)[:32].view(4, 8).to(torch.uint8), torch.rand(4, 8)
    options = {"examples": [((floats,), {})], "checks": ["dense"], "max_examples": 20}
    report = opcheck.check(lambda x: x.flip(-1), (integers,), reference=lambda x: x.flip(-1), **options)
    assert len(report.runs) == 2
