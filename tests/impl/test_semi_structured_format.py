"""Pruning, packing and the stored form."""

import copy
import gc
import io
import itertools
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from impl import SemiStructuredTensor, prune_2_4, to_sparse_semi_structured
from impl.semi_structured import storage

DTYPES = [torch.float16, torch.bfloat16, torch.int8, torch.float32]
backends = pytest.mark.parametrize("backend", ["native", "cusparselt"])
PATTERNS = torch.tensor([mask for mask in itertools.product((0, 1), repeat=4) if sum(mask) <= 2])
SAMPLE = Path(__file__).with_name("semi_structured_v1.pt")


def every_pattern(rows, columns, dtype=torch.float16, device="cpu"):
    """A 2:4 matrix in which all eleven patterns take turns. It uses no random numbers, so it never changes."""
    groups = torch.arange(rows * columns // 4)
    masks = PATTERNS[(groups + groups // 7) % len(PATTERNS)].view(rows, columns)
    values = torch.arange(rows * columns).view(rows, columns) % 251 - 125
    return (masks * values).to(device, dtype)


def inner_tensors(sparse):
    return [getattr(sparse, name) for name in sparse.__tensor_flatten__()[0]]


def saved_and_loaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


@given(st.lists(st.integers(-128, 127), min_size=4, max_size=4), st.sampled_from(DTYPES))
def test_prune_keeps_the_two_largest_and_the_earlier_of_equals(group, dtype):
    kept = sorted(range(4), key=lambda index: -abs(group[index]))[:2]
    expected = [value if index in kept else 0 for index, value in enumerate(group)]
    assert prune_2_4(torch.tensor(group, dtype=dtype)).tolist() == expected


def test_prune_with_extreme_values():
    nan, inf = float("nan"), float("inf")
    pruned = prune_2_4(torch.tensor([[inf, 1, -inf, nan], [nan, nan, nan, 1]]))
    torch.testing.assert_close(pruned, torch.tensor([[inf, 0, 0, nan], [nan, nan, 0, 0]]), equal_nan=True)
    assert prune_2_4(torch.tensor([1, 2, -128, 127], dtype=torch.int8)).tolist() == [0, 0, -128, 127]


@backends
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packing_round_trips(device, backend, dtype):
    @given(st.integers(0, 140), st.integers(0, 70), st.booleans())
    def round_trip(rows, groups, column_major):
        dense = every_pattern(rows, 4 * groups, dtype, device)
        sparse = to_sparse_semi_structured(dense.t().contiguous().t() if column_major else dense, backend=backend)
        assert (sparse.shape, sparse.dtype, sparse.device) == (dense.shape, dtype, dense.device)
        assert torch.equal(sparse.to_dense(), dense)

    round_trip()


@backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_special_values_round_trip(device, backend, dtype):
    tiny = torch.finfo(dtype).smallest_normal / 4
    dense = torch.tensor([[float("inf"), 0, 0, 1, -0.0, float("nan"), tiny, -0.0]], dtype=dtype, device=device)
    unpacked = to_sparse_semi_structured(dense, backend=backend).to_dense()
    torch.testing.assert_close(unpacked, dense, rtol=0, atol=0, equal_nan=True)


def test_first_crowded_group_is_named(device):
    dense = every_pattern(9, 24, device=device)
    dense[5, 12:15] = dense[5, 20:] = dense[7, :4] = 1
    with pytest.raises(ValueError, match=r"not 2:4 sparse: row 5, columns 12 to 15"):
        to_sparse_semi_structured(dense)


@pytest.mark.parametrize(
    ("dense", "options", "message"),
    [
        (torch.zeros(4, 6), {}, r"multiple of 4, got shape \(4, 6\)"),
        (torch.zeros(8), {}, "2-D matrix"),
        (torch.zeros(2, 4, 8), {}, "2-D matrix"),
        (torch.zeros(4, 4, dtype=torch.int64), {}, "cannot have dtype torch.int64"),
        (torch.zeros(4, 4).to_sparse(), {}, "needs a dense tensor"),
        (torch.zeros(4, 4), {"backend": "cutlass"}, "unknown 2:4 back end 'cutlass'"),
    ],
)
def test_bad_weights_are_refused(dense, options, message):
    with pytest.raises(ValueError, match=message):
        to_sparse_semi_structured(dense, **options)


def test_a_half_weight_takes_nine_sixteenths(device):
    dense = every_pattern(128, 192, device=device)
    stored = sum(inner.untyped_storage().nbytes() for inner in inner_tensors(to_sparse_semi_structured(dense)))
    assert stored == dense.nbytes * 9 / 16


@backends
def test_dropping_a_weight_frees_it_without_the_collector(device, backend):
    dense = every_pattern(128, 128, device=device).requires_grad_()
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated() if device == "cuda" else 0
        sparse = to_sparse_semi_structured(dense, backend=backend)
        nn.functional.linear(dense.detach(), sparse)
        references = [weakref.ref(tensor) for tensor in (sparse, *inner_tensors(sparse))]
        del sparse
        assert all(reference() is None for reference in references)
        assert device == "cpu" or torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


@pytest.mark.gpu
def test_unchecked_packing_and_products_never_synchronize():
    dense = every_pattern(256, 256, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        sparse = to_sparse_semi_structured(prune_2_4(dense), check=False)
        unpacked = sparse.to_dense()
        for x in (dense[:1], dense):
            nn.functional.linear(x, sparse)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(unpacked, dense)


@backends
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_save_and_load_on_any_device(device, backend, dtype):
    dense = every_pattern(100, 36, dtype)
    for source, target in (("cpu", device), (device, "cpu")):
        sparse = to_sparse_semi_structured(dense.to(source), backend=backend)
        loaded, flipped = saved_and_loaded([sparse, sparse.t()], map_location=target)
        assert (loaded.backend, loaded.device.type, flipped.transposed) == (backend, target, True)
        assert torch.equal(loaded.to_dense().cpu(), dense)
        assert torch.equal(flipped.to_dense().cpu(), dense.t())


@backends
def test_state_dict(device, backend):
    def layer(dense):
        made = nn.Linear(36, 100, device=device, dtype=dense.dtype)
        made.weight = nn.Parameter(to_sparse_semi_structured(dense, backend=backend))
        return made

    dense = every_pattern(100, 36, device=device)
    state = saved_and_loaded(layer(dense).state_dict())
    for source, assign in ((state, False), (state, True), (state | {"weight": dense}, False)):
        target = layer(torch.zeros_like(dense))
        target.load_state_dict(source, assign=assign)
        assert isinstance(target.weight, nn.Parameter)
        assert isinstance(target.weight, SemiStructuredTensor)
        assert torch.equal(target.weight.to_dense(), dense)


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_parameter_stays_one(duplicate, requires_grad):
    dense = every_pattern(8, 8)
    twin = duplicate(nn.Parameter(to_sparse_semi_structured(dense), requires_grad))
    assert isinstance(twin, nn.Parameter)
    assert twin.requires_grad == requires_grad
    assert torch.equal(twin.to_dense(), dense)


def test_version_1_checkpoint_still_opens(device):
    """Never write this file again: it stands for the checkpoints that users hold."""
    stored = torch.load(SAMPLE, weights_only=True, map_location=device)
    assert torch.equal(stored["float16"].to_dense().cpu(), every_pattern(70, 36))
    assert torch.equal(stored["int8 transposed"].to_dense().cpu(), every_pattern(5, 132, torch.int8).t())
    assert torch.equal(stored["bfloat16 cusparselt"].to_dense().cpu(), every_pattern(16, 64, torch.bfloat16))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "format version 2"), ({"positions": torch.zeros(8, 7, dtype=torch.uint8)}, "damaged")],
)
def test_unreadable_stored_forms_are_refused(change, message):
    stored = storage.stored_form(to_sparse_semi_structured(every_pattern(8, 8)))
    with pytest.raises(ValueError, match=message):
        storage.rebuild(stored | change)
