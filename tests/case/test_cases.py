"""Cases as data: strategies draw valid ones, edits keep them valid, and JSON keeps them whole."""

from pathlib import Path

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from opcheck import OneOf, Size, SparseTensor, Spec, Tensor, batch, strategies
from opcheck.case import FORMATS, KINDS, LAYOUTS, Case, Dense, Fill, Layout, Sparse, store
from opcheck.case.store import Address, SavedCase
from opcheck.checks.registry import DENSE
from opcheck.checks.sparse import require_invariants
from opcheck.inputs.edits import admits, resized
from opcheck.support.tensors import bits, parts
from opcheck.triage.shrink import shrink

m, k = Size("m", max=40), Size("k", multiple_of=4, max=40)
EVERYTHING = Spec(
    print,
    args={
        "x": Tensor(*batch(max=3), m, k, broadcast=[-1]),
        "w": Tensor(m, k, pattern="two_four", optional=True),
        "index": Tensor(k + 1, dtype=(torch.int64, torch.int32), low=0, high=m),
        "other": Tensor(m, dtype=(torch.bool, torch.complex64, torch.uint8, torch.float8_e4m3fn)),
        "a": SparseTensor(*batch(1, "stack", min=1, max=3), m, k, formats=FORMATS),
        "hybrid": SparseTensor(m, k, 2, formats=("coo", "csr"), dense_dims=1),
        "width": 2 * k,
        "choice": OneOf(None, 1, -0.0, float("inf"), "text", torch.int8, (1, [2.5])),
    },
    dtypes=(torch.float32, torch.bfloat16, torch.float64),
)


def geometry(tensor):
    coalesced = tensor.is_coalesced() if tensor.is_sparse else None
    return tensor.layout, tensor.dtype, coalesced, [(part.stride(), part.storage_offset()) for part in parts(tensor)]


def through_json(case, folder):
    path = folder / "case.json"
    path.write_text(store.dumps(SavedCase("op", Address("spec"), "cpu", case)))
    return store.load(path).case


@given(strategies.calls(EVERYTHING))
def test_a_case_survives_json_bit_for_bit_and_stride_for_stride(tmp_path_factory, call):
    loaded = through_json(Case("dense", (call,)), tmp_path_factory.getbasetemp()).call
    assert loaded.sizes == call.sizes
    for name, before in EVERYTHING.inputs(call).items():
        after = EVERYTHING.inputs(loaded)[name]
        if not isinstance(before, torch.Tensor):
            assert repr(after) == repr(before)
            continue
        assert geometry(after) == geometry(before)
        for old, new in zip(parts(before), parts(after), strict=True):
            old, new = (t.to(torch.complex128) for t in (old, new))
            torch.testing.assert_close(new, old, rtol=0, atol=0, equal_nan=True)
            assert torch.equal(new.real.nan_to_num().signbit(), old.real.nan_to_num().signbit())


def test_a_case_of_format_version_1_still_opens():
    saved = store.load(Path(__file__).with_name("saved") / "version_1.json")
    x, a = (saved.case.call.inputs[name].build() for name in "xa")
    assert (x.tolist(), x.stride(), x.storage_offset()) == ([[1, float("inf")], [-0.0, 4]], (1, 3), 1)
    assert (a.to_dense().tolist(), a._indices().stride(), a.is_coalesced()) == ([[0, 0], [12, 9]], (1, 2), False)
    assert saved.case.call.inputs["shape"] == (2, torch.int8)


@given(strategies.calls(EVERYTHING), st.integers(0, 12), st.integers(0, 3), st.booleans())
def test_drawn_and_resized_calls_are_valid(drawn, rows, groups, from_end):
    for call in (drawn, resized(EVERYTHING, drawn, {"m": rows, "k": 4 * groups, "batch0": None}, from_end)):
        assert admits(EVERYTHING, call)
        inputs = EVERYTHING.inputs(call)
        assert require_invariants([inputs["a"], inputs["hybrid"]]) == 2
        assert 0 <= inputs["index"].min() <= inputs["index"].max() <= call.sizes["m"]
        if inputs["w"] is not None:
            assert ((inputs["w"] != 0).unflatten(1, (call.sizes["k"] // 4, 4)).sum(-1) <= 2).all()


@given(strategies.tensors(values=KINDS))
def test_any_tensor_can_be_described_and_rebuilt(tensor):
    rebuilt = Dense.of(tensor).build()
    assert (bits(rebuilt), rebuilt.storage_offset()) == (bits(tensor), tensor.storage_offset())


@given(strategies.sparse_tensors((Size("b", min=1, max=3), m, k)))
def test_any_sparse_tensor_can_be_described_and_rebuilt(tensor):
    assert bits(Sparse.of(tensor).build()) == bits(tensor)


@pytest.mark.parametrize("name", LAYOUTS)
def test_strategies_reach_each_layout(name):
    found = find(
        strategies.tensors((2, 3, 4, 5)), lambda t: name in Layout.of(t).names(4), settings=settings(max_examples=2000)
    )
    assert found.is_contiguous() == (name in ("contiguous", "offset"))
    assert found.is_contiguous(memory_format=torch.channels_last) == (name == "channels_last")


@pytest.mark.parametrize(
    "wanted",
    [
        lambda t: t.is_coalesced() and t._nnz() > 1 and t._indices().stride() == (1, 2),
        lambda t: t.coalesce()._nnz() < t._nnz(),
        lambda t: t._nnz() > 1 and t._values().stride() == (2,),
        lambda t: t._nnz() == 0,
        lambda t: (t._values() == 0).any(),
    ],
)
def test_strategies_reach_awkward_coo_tensors(wanted):
    assert find(
        strategies.sparse_tensors((4, 6), formats=["coo"]), wanted, settings=settings(max_examples=2000)
    ).is_sparse


@given(strategies.two_four_tensors())
def test_two_four_tensors(tensor):
    assert ((tensor != 0).reshape(-1, 4).sum(-1) <= 2).all()


@pytest.mark.slow
@given(strategies.calls(EVERYTHING))
@settings(max_examples=10)
def test_a_case_that_always_fails_shrinks_to_the_simplest(call):
    smallest = shrink(EVERYTHING, DENSE, Case("dense", (call, call), {"mode": "no_grad"}), lambda case: True)
    assert (len(smallest.calls), smallest.options) == (1, {})
    assert smallest.call.sizes == {"batch0": None, "batch1": None, "stack0": None, "m": 1, "k": 4}
    assert (smallest.call.inputs["x"].traits, smallest.call.inputs["w"]) == (("contiguous",), None)


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_add_up_to_one_and_may_be_zero(kind):
    rows = Dense((6, 8), torch.float64, Fill(kind, pattern="probabilities")).tensor()
    torch.testing.assert_close(rows.sum(-1), torch.ones(6, dtype=torch.float64))
    assert (rows == 0).any() or kind not in ("zeros", "masked")
