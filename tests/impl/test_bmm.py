"""`impl.bmm` against dense products. Operands hold small integers, so every sum is exact in any order."""

import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from impl import BatchedCOO, BatchedCSR, bmm, traceable
from impl.batched import cuda
from impl.batched.strips import Sizes, Strips, choose_strips
from impl.cuda import DeviceInfo

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
KINDS = ["unsorted", "sorted", "csr"]
LAYOUTS = ["contiguous", "reversed", "stepped", "padded", "offset"]


def laid_out(tensor, layout):
    """The same values in other memory, with poison in the gaps."""
    if layout == "contiguous":
        return tensor
    if layout == "reversed":
        order = list(range(tensor.ndim))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    *outer, size = tensor.shape
    part = {"stepped": slice(0, 2 * size, 2), "padded": slice(0, size), "offset": slice(1, size + 1)}[layout]
    room = tensor.new_full((*outer, 2 * size + 8), math.nan if tensor.is_floating_point() else -(2**30))
    return room[..., part].copy_(tensor)


def integers(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(-3, 4, shape).to(device, dtype)


def operand(kind, shape, rows, dtype=torch.float32, device="cpu", index=torch.int64, layouts=("contiguous",) * 2):
    """A random operand with entries in `rows`, (batch, nnz of each matrix). It has duplicates and stored zeros."""
    batch, height, depth = shape
    rows = rows.sort().values
    columns = torch.randint(max(depth, 1), rows.shape)
    values = integers(*rows.shape, dtype=dtype, device=device)
    if kind == "csr":
        crow = torch.searchsorted(rows, torch.arange(height + 1).repeat(batch, 1))
        crow, columns = (laid_out(part.to(device, index), layouts[0]) for part in (crow, columns))
        return BatchedCSR(crow, columns, laid_out(values, layouts[1]), shape)
    indices = torch.stack((torch.arange(batch)[:, None].expand_as(rows), rows, columns)).flatten(1)
    if kind == "unsorted":
        indices = indices[:, torch.randperm(rows.numel())]
        indices[0] //= 2  # COO matrices need not be equally full
    indices = laid_out(indices.to(device, index), layouts[0])
    return BatchedCOO(indices, laid_out(values.flatten(), layouts[1]), shape, kind == "sorted")


def scattered(kind, shape, nnz, **options):
    nnz = nnz if all(shape) else 0
    return operand(kind, shape, torch.randint(max(shape[1], 1), (shape[0], nnz)), **options)


def to_dense(sparse):
    """In float64, and differentiable."""
    if isinstance(sparse, BatchedCOO):
        where = tuple(sparse.indices.long())
    else:
        positions = torch.arange(sparse.values.shape[1], device=sparse.values.device)
        rows = (sparse.crow_indices[:, None, 1:] <= positions[:, None]).sum(2)
        where = (torch.arange(len(rows), device=rows.device)[:, None], rows, sparse.col_indices.long())
    values = sparse.values.double()
    return values.new_zeros(sparse.shape).index_put(where, values, accumulate=True)


def assert_product(sparse, dense, **options):
    leaves = sparse.values.requires_grad_(), dense.requires_grad_()
    got, expected = bmm(sparse, dense, **options), (to_dense(sparse) @ dense.double()).to(dense.dtype)
    with torch.no_grad():  # this one may skip the dispatcher
        plain = bmm(sparse, dense, **options)
    assert got.is_contiguous()
    torch.testing.assert_close((got, plain), (expected, expected), rtol=0, atol=0)
    upstream = laid_out(integers(*got.shape, dtype=got.dtype, device=got.device), "padded")
    gradients = [torch.autograd.grad(result, leaves, upstream) for result in (got, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@given(
    shape=st.tuples(st.integers(0, 5), st.integers(0, 70), st.integers(0, 20)),
    columns=st.sampled_from([8, 1, 0, 3, 10, 100, 131, 1040]),
    nnz=st.integers(0, 200),
    dtype=st.sampled_from(DTYPES),
    index=st.sampled_from([torch.int64, torch.int32]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    deterministic=st.booleans(),
)
def test_product_and_gradients(device, kind, shape, columns, nnz, dtype, index, layouts, deterministic):
    torch.manual_seed(0)
    sparse = scattered(kind, shape, nnz, dtype=dtype, device=device, index=index, layouts=layouts)
    dense = laid_out(integers(shape[0], shape[2], columns, dtype=dtype, device=device), layouts[2])
    assert_product(sparse, dense, deterministic=deterministic)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("columns", "dtype"), [(1, torch.float64), (20, torch.float32), (72, torch.float16)])
@pytest.mark.parametrize("depth", [50, 33000])
def test_long_rows_among_short_ones(device, kind, columns, dtype, depth):
    lengths = torch.tensor([511, 0, 512, 513, 3, 1024, 1025, 1, 9000, 8193])
    rows = torch.stack([torch.repeat_interleave(order) for order in (lengths, lengths.flip(0), lengths.roll(3))])
    sparse = operand(kind, (3, 10, depth), rows, dtype, device)
    assert_product(sparse, integers(3, depth, columns, dtype=dtype, device=device))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "nnz", "columns"), [((3000, 9, 5), 7, 6), ((2, 3, 4), 5, 9001), ((1, 9000, 3), 40, 4)]
)
def test_extreme_shapes(device, kind, shape, nnz, columns):
    assert_product(scattered(kind, shape, nnz, device=device), integers(shape[0], shape[2], columns, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_more_work_than_the_device_holds_at_once(kind):
    sparse = scattered(kind, (4000, 200, 8), 500, device="cuda")
    assert_product(sparse, integers(4000, 8, 12, device="cuda"))


STRIPS = [
    Strips(staged=True, lanes=8, vectors=1, threads=1024, chunks=1),
    Strips(staged=True, lanes=8, vectors=2, threads=256, chunks=2),
    Strips(staged=True, lanes=2, vectors=1, threads=64, chunks=3),
    Strips(staged=True, lanes=32, vectors=1, threads=512, chunks=1),
    Strips(staged=False, lanes=16, vectors=2, threads=128, chunks=7),
]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strips", STRIPS, ids=lambda strips: "-".join(map(str, strips)))
def test_strips_with_tails_and_long_rows(kind, strips):
    lengths = torch.tensor([7, 0, 8, 9, 513, 33, 1, 0, 512, 64, 2] * 7 + [0] * 70 + [3] + [0] * 31)
    rows = torch.stack([torch.repeat_interleave(order) for order in (lengths, lengths.flip(0), lengths.roll(3))])
    cases = [(torch.float32, 132, "contiguous"), (torch.bfloat16, 72, "padded"), (torch.float64, 67, "stepped")]
    for dtype, columns, layout in cases:
        sparse = operand(kind, (3, len(lengths), 50), rows, dtype, "cuda", layouts=(layout, layout))
        dense = laid_out(integers(3, 50, columns, dtype=dtype, device="cuda"), layout)
        if kind == "csr":
            got = cuda.bmm_csr(*sparse[:3], dense, len(lengths), False, strips)
        else:
            got = cuda.bmm_coo(*sparse[:2], dense, len(lengths), sparse.coalesced, False, strips)
        assert torch.equal(got, (to_dense(sparse) @ dense.double()).to(dtype))
        got.fill_(77)  # or the next result, in the same memory, could be right without being written


@given(*[st.integers(1, 5000)] * 3, st.integers(1, 10**8), st.integers(1, 3000), st.sampled_from([2, 4, 8, 16]))
def test_every_size_gets_strips_that_the_gpu_can_run(batch, rows, depth, nnz, vectors, vector_bytes):
    for gpu in (DeviceInfo((9, 0), 132, 232448), DeviceInfo((7, 5), 40, 65536)):
        if strips := choose_strips(Sizes(batch, rows, depth, nnz, vectors, vector_bytes), gpu):
            assert strips.threads % 32 == 0 and strips.threads % (strips.lanes * strips.vectors) == 0
            assert not strips.staged or depth * strips.lanes * strips.vectors * vector_bytes <= gpu.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("side", "each"), [(1100, 300), (200, 9000), (1000, 40_000)])
def test_large_products_on_the_strips_that_are_chosen(kind, dtype, side, each):
    sparse = scattered(kind, (8, side, side), each, dtype=dtype, device="cuda")
    assert_product(sparse, integers(8, side, 1064, dtype=dtype, device="cuda"))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    shape = (3, 2**14, 2**14)
    dense = torch.zeros(3, 2**14, 2**16, dtype=torch.float16, device="cuda")
    dense[-1, -1] = 3
    corner = torch.tensor(shape, device="cuda")[:, None] - 1
    product = bmm(BatchedCOO(corner, dense.new_full((1,), 2), shape), dense)
    assert product[-1, -1].unique().tolist() == [6]
    assert product.flatten(0, 1)[:-1].amax() == 0


@pytest.mark.parametrize("shape", [(1, 5, 8), (3, 1, 8), (3, 5, 1), (1, 1, 1)])
def test_expanded_dense_operand(device, shape):
    assert_product(scattered("sorted", (3, 4, 5), 9, device=device), integers(*shape, device=device).expand(3, 5, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_accumulate_in_float32(device, dtype):
    indices = torch.zeros(3, 400, dtype=torch.int64, device=device)
    values = torch.ones(400, dtype=dtype, device=device)
    values[0], values[-1] = 4096, -4096
    product = bmm(BatchedCOO(indices, values, (1, 1, 1), True), values.new_ones(1, 1, 8))
    assert product.unique().tolist() == [398]


def test_only_stored_entries_meet_non_finite_values(device):
    sparse = torch.sparse_coo_tensor([[0, 0], [0, 1], [1, 2]], [2.0, 0.0], (1, 3, 3), device=device)
    dense = torch.tensor([[[math.nan], [math.inf], [math.inf]]], device=device)
    torch.testing.assert_close(bmm(sparse, dense).flatten().tolist(), [math.inf, math.nan, 0.0], equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("coalesced", [False, True])
def test_native_coo(device, layout, coalesced):
    indices, values, shape, _ = scattered("unsorted", (3, 4, 3), 20, device=device)
    if coalesced:
        merged = torch.sparse_coo_tensor(indices, values, shape).coalesce()
        indices, values = merged.indices(), merged.values()
    indices, values = laid_out(indices, layout), laid_out(values, layout).requires_grad_()
    sparse = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced)
    dense = integers(3, 3, 5, device=device)
    got, expected = bmm(sparse, dense), (to_dense(BatchedCOO(indices, values, shape)) @ dense.double()).float()
    assert torch.equal(got, expected)

    to_sparse, to_values = torch.autograd.grad(got.sum(), (sparse, values))
    assert torch.equal(to_values, torch.autograd.grad(expected.sum(), values)[0])
    stored = to_dense(BatchedCOO(indices, torch.ones_like(values), shape)) > 0
    assert torch.equal(to_sparse.to_dense(), stored * dense.sum(2)[:, None])


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_native_csr(device, index):
    matrices = torch.tensor([[[1.0, 0, 2], [0, 0, 0]], [[0, 3, 0], [4, 0, 0]]], device=device)
    csr, dense = matrices.to_sparse_csr(), integers(2, 3, 4, device=device)
    values = csr.values().clone().requires_grad_()
    sparse = torch.sparse_csr_tensor(csr.crow_indices().to(index), csr.col_indices().to(index), values, csr.shape)
    product = bmm(sparse, dense)
    assert torch.equal(product, matrices @ dense)
    assert torch.equal(torch.autograd.grad(product.sum(), values)[0], dense.sum(2).gather(1, csr.col_indices()))


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(device, kind):
    sparse = scattered(kind, (2, 3, 2), 3, dtype=torch.float64, device=device)
    dense = torch.randn(2, 2, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda values, dense: bmm(sparse._replace(values=values), dense, deterministic=True),
        (sparse.values.requires_grad_(), dense),
        fast_mode=True,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("globally", [False, True])
def test_deterministic_runs_give_the_same_bits(device, kind, globally):
    sparse = operand(kind, (2, 40, 33000), torch.randint(40, (2, 30000)).clamp(10, 38), device=device)
    leaves = sparse.values.normal_().requires_grad_(), torch.randn(2, 33000, 8, device=device, requires_grad=True)

    def run():
        product = bmm(sparse, leaves[1], deterministic=not globally)
        return product, *torch.autograd.grad(product, leaves, product)

    torch.use_deterministic_algorithms(globally)
    try:
        torch.testing.assert_close([run() for _ in range(4)], [run()] * 4, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_treats_it_as_torch_bmm(device):
    sparse, dense = scattered("sorted", (2, 3, 4), 5, device=device), integers(2, 4, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(bmm(sparse, dense.bfloat16()), torch.bmm(to_dense(sparse).float(), dense))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "backend"), [("unsorted", "inductor"), ("sorted", "aot_eager"), ("csr", "aot_eager")])
def test_one_graph_serves_every_size(device, kind, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(bmm, backend=counter, fullgraph=True, dynamic=True)
    for shape, nnz, columns in [((4, 5, 7), 11, 9), ((2, 17, 6), 30, 4), ((6, 2, 2), 2, 33)]:
        sparse = scattered(kind, shape, nnz, device=device)
        leaves = sparse.values.detach().requires_grad_(), integers(shape[0], shape[2], columns, device=device)
        sparse = sparse._replace(values=leaves[0])
        results = [function(sparse, leaves[1].requires_grad_()) for function in (compiled, bmm)]
        torch.testing.assert_close(*[(out, torch.autograd.grad(out, leaves, out)) for out in results], rtol=0, atol=0)
    assert counter.frame_count == 1


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_native_operand_runs_outside_the_graph(device, layout):
    matrices, dense = torch.eye(3, device=device).repeat(2, 1, 1), integers(2, 3, 4, device=device)
    counter = CompileCounterWithBackend("eager")
    assert torch.equal(torch.compile(bmm, backend=counter)(matrices.to_sparse(layout=layout), dense), dense)
    assert counter.frame_count == 0


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_wrapped_native_operand_enters_the_graph(device, layout, differentiable):
    sparse = torch.eye(3, device=device).repeat(2, 1, 1).to_sparse(layout=layout).requires_grad_(differentiable)
    dense = integers(2, 3, 4, device=device)
    torch.compiler.reset()
    product = torch.compile(bmm, backend="aot_eager", fullgraph=True)(traceable(sparse), dense)
    assert torch.equal(product, dense)
    if differentiable:
        product.sum().backward()
        assert torch.equal(sparse.grad.to_dense(), dense.sum(2).diag_embed())


def test_dispatch_modes_see_the_operator(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    seen, sparse, dense = [], scattered("sorted", (2, 3, 4), 5, device=device), integers(2, 4, 8, device=device)
    with Recorder():
        bmm(sparse, dense)
    assert seen == [torch.ops.impl.bmm_coo.default]


def test_lazily_negated_operand(device):
    sparse, dense = scattered("csr", (2, 3, 4), 5, device=device), integers(2, 4, 8, device=device)
    assert torch.equal(bmm(sparse, (1j * dense).conj().imag), -bmm(sparse, dense))


def test_forward_mode_is_refused_rather_than_zero():
    sparse, dense = scattered("sorted", (2, 3, 4), 5), integers(2, 4, 8)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda dense: bmm(sparse, dense), (dense,), (dense,))


def test_export_with_a_dynamic_nnz():
    class Layer(torch.nn.Module):
        def forward(self, indices, values, dense):
            return bmm(BatchedCOO(indices, values, (2, 4, 5)), dense)

    first, second = ((*scattered("unsorted", (2, 4, 5), nnz)[:2], integers(2, 5, 3)) for nnz in (6, 11))
    nnz = torch.export.Dim("nnz")
    program = torch.export.export(Layer(), first, dynamic_shapes=({1: nnz}, {0: nnz}, None))
    assert torch.equal(program.module()(*second), Layer()(*second))


def test_traceable_shares_memory():
    sparse = torch.eye(3)[None].to_sparse()
    indices, values, shape, coalesced = traceable(sparse)
    assert (indices.data_ptr(), values.data_ptr()) == (sparse.indices().data_ptr(), sparse.values().data_ptr())
    assert (shape, coalesced) == ((1, 3, 3), True)


ONES = torch.ones(2, 3, 3)


@pytest.mark.parametrize(
    ("sparse", "dense", "error", "message"),
    [
        (ONES, ONES, TypeError, "COO, CSR or BSR.*got torch.strided"),
        (ONES.to_sparse_csc(), ONES, TypeError, "got torch.sparse_csc"),
        ((ONES, ONES), ONES, TypeError, "got tuple"),
        (ONES.to_sparse(), ONES.to_sparse(), TypeError, "must be a dense tensor"),
        (ONES.to_sparse(), ONES[:1], ValueError, r"got \(2, 3, 3\) and \(1, 3, 3\)"),
        (ONES.to_sparse_csr(), ONES[:, :2], ValueError, r"got \(2, 3, 3\) and \(2, 2, 3\)"),
        (ONES[0].to_sparse(), ONES, ValueError, r"got \(3, 3\) and"),
        (ONES.to_sparse(2), ONES, ValueError, "no dense dimensions"),
        (ONES.to_sparse(), ONES.half(), TypeError, "torch.float32 and torch.float16"),
        (ONES.long().to_sparse(), ONES.long(), TypeError, "got torch.int64"),
        (ONES.to_sparse(), ONES.to("meta"), ValueError, "values on cpu and dense on meta"),
        (BatchedCOO(ONES[0], ONES[0, 0], ONES.shape), ONES, TypeError, "int32 or int64"),
        (traceable(ONES.to_sparse_csr())._replace(shape=(2, 4, 3)), ONES, ValueError, r"shape \(2, 5\)"),
    ],
)
def test_mismatches_are_named(sparse, dense, error, message):
    with pytest.raises(error, match=message):
        bmm(sparse, dense)


BAD_INDICES = {
    "coo([[0, 2], [0, 0], [0, 0]], False)": "out of range",
    "coo([[0, 0], [0, 2], [0, 0]], True)": "out of range",
    "coo([[0, 1], [0, -1], [0, 0]], False)": "out of range",
    "coo([[0, 0], [0, 0], [0, 2**40]], True)": "out of range",
    "coo([[1, 0], [0, 0], [0, 0]], True)": "not sorted",
    "csr([0, 1, 2], [0, -1])": "column index.*out of range",
    "csr([0, 9, 2], [0, 1])": "crow_indices.*out of range",
    "csr([0, 1, 1], [0, 1])": "crow_indices.*out of range",
}
BAD_PROGRAM = """
import torch
from impl import BatchedCOO, BatchedCSR, bmm
with torch.device("{device}"):
    coo = lambda indices, coalesced: BatchedCOO(torch.tensor(indices), torch.ones(2), (2, 2, 2), coalesced)
    csr = lambda crow, col: BatchedCSR(torch.tensor([crow] * 2), torch.tensor([col] * 2), torch.ones(2, 2), (2, 2, 2))
    bmm({sparse}, torch.ones(2, 2, {columns})).cpu()
"""


@pytest.mark.parametrize(("sparse", "message"), BAD_INDICES.items())
def test_bad_indices_raise_at_once_on_the_cpu(sparse, message):
    with pytest.raises((IndexError, ValueError), match=message):
        exec(BAD_PROGRAM.format(device="cpu", sparse=sparse, columns=4), {})


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [4, 2**21], ids=["one kernel", "two kernels"])
def test_bad_indices_trip_a_device_assertion(columns):
    def run(sparse):  # an assertion ruins the CUDA context, so each needs a process
        program = BAD_PROGRAM.format(device="cuda", sparse=sparse, columns=columns)
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120).stderr

    with ThreadPoolExecutor() as pool:
        for printed, message in zip(pool.map(run, BAD_INDICES), BAD_INDICES.values()):
            assert "device-side assert" in printed
            assert re.search(f"impl.bmm: .*{message}", printed)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_graph_replay_follows_new_entries(kind, deterministic):
    """Capture fails on any copy to the host, so this also shows that there is none, forwards or backwards."""
    sparse, other = (scattered(kind, (5, 6, 7), 20, device="cuda") for _ in range(2))
    dense, graph = integers(5, 7, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leaves = sparse.values.detach().requires_grad_(), dense.detach().requires_grad_()
        product = bmm(sparse._replace(values=leaves[0]), leaves[1], deterministic=deterministic)
        _, to_dense_operand = torch.autograd.grad(product.sum(), leaves)
    for captured, new in zip(sparse, other):
        if isinstance(captured, torch.Tensor):
            captured.copy_(new)
    graph.replay()
    assert torch.equal(product, to_dense(other).float() @ dense)
    assert torch.equal(to_dense_operand, to_dense(other).float().mT @ torch.ones_like(product))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "launches"), [("sorted", 1), ("csr", 1), ("unsorted", 2)])
@pytest.mark.parametrize("batch", [2, 5000])
def isolated_launches_and_memory(kind, launches, batch):
    """test_isolated.py runs this."""
    sparse, dense = scattered(kind, (batch, 30, 300), 10, device="cuda"), integers(batch, 300, 2, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        product = bmm(sparse, dense)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == launches
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 8 * (product.shape[:2].numel() + sparse.values.numel()) + 2**20


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["reversed", "stepped"])
@pytest.mark.parametrize("nnz", [20, 9000])
def test_a_strided_dense_operand_with_few_and_with_many_entries(kind, layout, nnz, device):
    sparse = scattered(kind, (2, 40, 30), nnz, device=device)
    dense = laid_out(integers(2, 30, 260, device=device), layout)
    assert torch.equal(bmm(sparse, dense).double(), to_dense(sparse) @ dense.double())
