"""The conversions against torch's own, bit for bit."""

import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

import impl
from impl.compressed import cpu
from impl.compressed.format import DTYPES
from impl.compressed.ops import compress

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")

FORMATS = ["csr", "csc", "bsr", "bsc"]


def arguments(format, blocksize):
    return (blocksize,) if format[0] == "b" else ()


def ours(dense, format, blocksize=None):
    return getattr(impl, f"to_sparse_{format}")(dense, *arguments(format, blocksize))


def stock(dense, format, blocksize=None):
    return getattr(dense, f"to_sparse_{format}")(*arguments(format, blocksize))


def parts(sparse):
    if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    return sparse.ccol_indices(), sparse.row_indices(), sparse.values()


def bits(tensor):
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_as_torch(dense, format, blocksize=None):
    got, expected = ours(dense, format, blocksize), stock(dense.cpu(), format, blocksize)
    assert (got.layout, got.shape, got.dtype, got.device) == (expected.layout, dense.shape, dense.dtype, dense.device)
    for part, expected_part in zip(parts(got), parts(expected)):
        assert (part.shape, part.dtype, part.is_contiguous()) == (expected_part.shape, expected_part.dtype, True)
        assert torch.equal(bits(part), bits(expected_part))


def patterned(batch, grid, blocksize, density, dtype=torch.float32):
    """Each matrix keeps its own choice of equally many blocks, and a block may owe that to a single element."""
    (rows, columns), (height, width) = grid, blocksize
    kept = torch.rand(*batch, rows * columns).argsort() < round(density * rows * columns)
    scores = torch.rand(*batch, rows * columns, height * width)
    non_zero = kept[..., None] & ((scores < 0.1) | (scores == scores.amax(-1, keepdim=True)))
    blocks = torch.where(non_zero, 1 + 100 * scores, -0.0).view(*batch, rows, columns, height, width)
    return blocks.transpose(-3, -2).reshape(*batch, rows * height, columns * width).to(dtype)


def relaid(dense, order, padding=0, step=1):
    """The same values with dimensions stored in `order`, amid non-zeros that must not be read."""
    permuted = dense.permute(order)
    *outer, size = permuted.shape
    room = dense.new_ones(*outer, size * step + padding)
    start = padding // 2
    room = room[..., start : start + size * step : step].copy_(permuted)
    return room.permute([order.index(dimension) for dimension in range(dense.ndim)])


@pytest.mark.parametrize("format", FORMATS)
@given(data=st.data())
def test_equals_torch(device, format, data):
    torch.manual_seed(0)
    sides = st.sampled_from([1, 2, 3, 8, 16] if format[0] == "b" else [1])
    blocksize = data.draw(st.tuples(sides, sides))
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3))
    grid = [data.draw(st.integers(0, 150 // side)) for side in blocksize]
    dtype = data.draw(st.sampled_from([torch.float16, torch.float32, torch.float64, torch.int8, torch.complex128]))
    dense = patterned(batch, grid, blocksize, data.draw(st.sampled_from([0.1, 0.5, 0, 1])), dtype).to(device)
    order = data.draw(st.permutations(range(dense.ndim)))
    dense = relaid(dense, order, data.draw(st.sampled_from([0, 1, 3, 32])), data.draw(st.sampled_from([1, 1, 2])))
    assert_same_as_torch(dense, format, blocksize)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("batch", "grid", "blocksize"),
    [((), (1, 70001), (1, 2)), ((), (70001, 2), (2, 1)), ((2,), (70, 1300), (1, 1)), ((2100,), (2, 3), (2, 2)),
     ((2,), (2, 3), (100, 520))],
)  # fmt: skip
def test_extreme_shapes(device, format, batch, grid, blocksize):
    dense = patterned(batch, grid, blocksize if format[0] == "b" else (1, 1), 0.3, torch.float16)
    assert_same_as_torch(dense.to(device), format, blocksize)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_offsets_past_32_bits(format):
    dense = torch.zeros(2**16 + 32, 2**16, dtype=torch.int8, device="cuda")
    dense[5, 7], dense[-1, -2] = 1, 2
    offsets, plain, values = parts(ours(dense, format, (32, 32)))
    side = 32 if format[0] == "b" else 1
    places = (7, 2**16 - 2) if format[-1] == "r" else (5, 2**16 + 31)
    assert (offsets[-2:].tolist()[1], plain.tolist()) == (2, [place // side for place in places])
    assert values[values != 0].tolist() == [1, 2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_single_bit_of_every_dtype(device, dtype):
    """Covers -0.0, subnormals and either part of a complex number; all ones is a NaN."""
    count = 1 if dtype == torch.bool else 8 * dtype.itemsize
    patterns = [0, 2**count - 1, *(1 << bit for bit in range(count))]
    memory = bytearray(b"".join(pattern.to_bytes(dtype.itemsize, "little") for pattern in patterns * 32))
    dense = torch.frombuffer(memory, dtype=dtype).view(2, -1).to(device)
    for blocksize in (1, 1), (2, 1), (1, 2):
        assert_same_as_torch(dense, "bsr", blocksize)


@pytest.mark.parametrize("format", FORMATS)
def test_expanded_and_conjugated_inputs(device, format):
    row = torch.tensor([0, 0, 1j, math.nan, -0.0, 2], device=device)
    assert_same_as_torch(row.expand(3, 2, 4, 6), format, (2, 2))
    assert_same_as_torch(row[:, None].expand(3, 6, 4), format, (2, 2))
    assert torch.equal(ours(row[None, :3].conj(), format, 1).values().flatten(), row[2:3].conj())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("piece", [1, 7, 50])
def test_cpu_pieces_join_up(monkeypatch, format, piece):
    monkeypatch.setattr(cpu, "_PIECE_ELEMENTS", piece)
    assert_same_as_torch(patterned((2, 3), (4, 5), (2, 2) if format[0] == "b" else (1, 1), 0.4), format, (2, 2))


def test_empty_batch(device):
    sparse = ours(torch.ones(2, 0, 4, 6, device=device), "bsc", (2, 3))
    assert [part.shape for part in parts(sparse)] == [(2, 0, 3), (2, 0, 0), (2, 0, 0, 2, 3)]


@pytest.mark.parametrize("format", FORMATS)
def test_unequal_counts_name_two_matrices(device, format):
    dense = torch.eye(4, device=device).repeat(3, 700, 1, 1)
    dense[1, 650, 0, 3], dense[2, 5] = 1, 0
    counts = (2, 3) if format[0] == "b" else (4, 5)
    with pytest.raises(ValueError, match=r"matrix \[0, 0\] has {} and matrix \[1, 650\] has {}".format(*counts)):
        ours(dense, format, (2, 2))


@pytest.mark.parametrize(
    ("dense", "blocksize", "error", "message"),
    [
        (torch.ones(4, 6), (2, 4), ValueError, r"to_sparse_bsr.*\(4, 6\) must be divisible by blocksize \(2, 4\)"),
        (torch.ones(4, 6), (0, 2), ValueError, r"positive integers, got \(0, 2\)"),
        (torch.ones(4, 6), (), ValueError, r"positive integers, got \(\)"),
        (torch.ones(4, 6), 2.0, ValueError, "positive integers, got 2.0"),
        (torch.ones(4), (1, 1), ValueError, "at least 2 dimensions"),
        (torch.empty(2, 2, dtype=torch.bits8), (1, 1), TypeError, "torch.bits8"),
        (torch.ones(4, 6).to_sparse(), (1, 1), TypeError, "dense tensor, got torch.sparse_coo"),
    ],
    ids=["indivisible", "zero", "empty", "float", "vector", "dtype", "sparse"],
)
def test_bad_arguments_are_named(dense, blocksize, error, message):
    with pytest.raises(error, match=message):
        ours(dense, "bsr", blocksize)


@pytest.mark.parametrize("format", FORMATS)
def test_gradient_equals_torch(device, format):
    blocksize = (2, 3) if format[0] == "b" else ()
    dense = patterned((2,), (3, 4), blocksize or (1, 1), 0.5).to(device).requires_grad_()
    results = (
        stock(dense, format, blocksize).values(),
        ours(dense, format, blocksize).values(),
        compress(dense, format[-1] == "c", blocksize)[2],
    )
    expected, *got = (torch.autograd.grad(values.square().sum(), dense)[0] for values in results)
    assert all(torch.equal(gradient, expected) for gradient in got)


def test_fake_nnz_is_unbacked():
    with FakeTensorMode(shape_env=ShapeEnv()):
        offsets, plain, values = compress(torch.empty(5, 4, 9), True, (2, 3))
    nnz = plain.shape[1]
    assert free_unbacked_symbols(nnz)
    assert (offsets.shape, plain.shape, values.shape) == ((5, 4), (5, nnz), (5, nnz, 2, 3))


@pytest.mark.slow
def test_one_graph_serves_every_size_and_nnz(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda dense: compress(dense, True, (2, 3)), fullgraph=True, dynamic=True)
    compiled(patterned((3,), (4, 5), (2, 3), 0.5).to(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for density in 0, 0.03, 0.6:
            dense = patterned((2,), (5, 7), (2, 3), density).to(device)
            torch.testing.assert_close(compiled(dense), parts(stock(dense, "bsc", (2, 3))), rtol=0, atol=0)


def test_public_function_inside_a_compiled_one(device):
    dense = torch.eye(4, device=device)
    compiled = torch.compile(lambda dense: impl.to_sparse_bsr(dense + dense, 2), backend="aot_eager")
    assert torch.equal(compiled(dense).to_dense(), 2 * dense)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def isolated_launches_and_synchronizations_do_not_grow_with_the_batch(format):
    """test_isolated.py runs this."""

    def launches(batch):
        dense = torch.eye(8, device="cuda").repeat(batch, 1, 1)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                ours(dense, format, (2, 2))
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
        return sum(event.device_type.name == "CUDA" for event in profile.events())

    assert 0 < launches(2) == launches(5000) <= 6


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_scratch_memory_is_far_from_a_dense_copy(format):
    dense = torch.eye(8192, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    sparse = ours(dense, format, (16, 16))
    assert sparse.values().sum() == 8192
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
