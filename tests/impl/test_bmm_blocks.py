"""The block-sparse `impl.bmm` against dense products. Operands hold small integers, so every sum is exact."""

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

import impl
from impl import BatchedBSR, bmm, traceable
from impl.batched.blocks import cuda
from impl.batched.blocks.plan import Sizes, choose, mma_variants, wgmma_variants
from impl.batched.blocks.variants import Mma, Wgmma
from impl.cuda import DeviceInfo, device_info
from tests.impl.test_bmm import DTYPES, LAYOUTS, integers, laid_out

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")

H100, A100 = DeviceInfo((9, 0), 132, 232448), DeviceInfo((8, 0), 108, 166912)
SMALL_BLOCKS = [(1, 1), (2, 3), (4, 4), (9, 1), (8, 16)]
LARGE_BLOCKS = [(16, 16), (32, 32), (64, 64), (128, 128), (48, 32), (16, 128), (256, 16), (20, 40)]


def operand(grid, block, nnz, dtype=torch.float32, device="cpu", index=torch.int64, layouts=("contiguous",) * 2):
    """`grid` is the batch, the block rows and the block columns. Blocks repeat, and a row's are in no order."""
    (batch, rows, columns), nnz = grid, nnz if all(grid[1:]) else 0
    crow = torch.searchsorted(
        torch.randint(max(rows, 1), (batch, nnz)).sort().values, torch.arange(rows + 1).repeat(batch, 1)
    )
    col = torch.randint(max(columns, 1), (batch, nnz))
    indices = (laid_out(part.to(device, index), layouts[0]) for part in (crow, col))
    values = laid_out(integers(batch, nnz, *block, dtype=dtype, device=device), layouts[1])
    return BatchedBSR(*indices, values, (batch, rows * block[0], columns * block[1]))


def to_dense(sparse):
    """In float64, and differentiable."""
    crow, col, values, (batch, rows, depth) = sparse
    nnz, height, width = values.shape[1:]
    row = (crow[:, None, 1:] <= torch.arange(nnz, device=col.device)[:, None]).sum(2)
    where = torch.arange(batch, device=col.device)[:, None], row, col.long()
    blocks = values.new_zeros(batch, rows // height, depth // width, height, width, dtype=torch.float64)
    return blocks.index_put(where, values.double(), accumulate=True).transpose(2, 3).reshape(sparse.shape)


def dense_for(sparse, columns):
    return integers(sparse.shape[0], sparse.shape[2], columns, dtype=sparse.values.dtype, device=sparse.values.device)


def assert_product(sparse, dense):
    leaves = sparse.values.requires_grad_(), dense.requires_grad_()
    got, expected = bmm(sparse, dense), (to_dense(sparse) @ dense.double()).to(dense.dtype)
    with torch.no_grad():  # this one may skip the dispatcher
        plain = bmm(sparse, dense)
    assert got.is_contiguous()
    torch.testing.assert_close((got, plain), (expected, expected), rtol=0, atol=0)
    upstream = laid_out(integers(*got.shape, dtype=got.dtype, device=got.device), "padded")
    gradients = [torch.autograd.grad(result, leaves, upstream) for result in (got, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("blocks", [SMALL_BLOCKS, LARGE_BLOCKS], ids=["small", "large"])
@given(
    data=st.data(),
    grid=st.tuples(*[st.sampled_from([2, 0, 1, 3])] * 3),
    columns=st.sampled_from([8, 1, 0, 3, 72, 131]),
    nnz=st.sampled_from([5, 0, 1, 12]),
    dtype=st.sampled_from(DTYPES),
    index=st.sampled_from([torch.int64, torch.int32]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
)
def test_product_and_gradients(device, blocks, data, grid, columns, nnz, dtype, index, layouts):
    torch.manual_seed(0)
    sparse = operand(grid, data.draw(st.sampled_from(blocks)), nnz, dtype, device, index, layouts)
    assert_product(sparse, laid_out(dense_for(sparse, columns), layouts[2]))


@pytest.mark.gpu
@pytest.mark.parametrize("block", LARGE_BLOCKS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensor_cores_on_each_layout(block, layout):
    sparse = operand((2, 5, 3), block, 9, torch.bfloat16, "cuda", layouts=(layout, layout))
    for columns in (136, 35):
        assert_product(sparse, laid_out(dense_for(sparse, columns), layout))


@pytest.mark.gpu
@pytest.mark.parametrize("block", LARGE_BLOCKS[:-1], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_variant_with_tails_and_many_patches(block, dtype):
    variants = [*mma_variants(block[0]), *(wgmma_variants(*block) if device_info(0).capability == (9, 0) else ())]
    for grid, nnz, columns in [((1, 1, 1), 1, 8), ((3, 19, 7), 400, 328), ((2, 4500 // block[0], 3), 50, 2056)]:
        sparse = operand(grid, block, nnz, dtype, "cuda")
        dense = laid_out(dense_for(sparse, columns), "padded")
        expected = (to_dense(sparse) @ dense.double()).to(dtype)
        for variant in variants:
            got = cuda.bmm_bsr(*sparse[:3], dense, sparse.shape[1], variant)
            assert torch.equal(got, expected), variant
            got.fill_(77)  # or the next result, in the same memory, could be right without being written


sides, counts = st.integers(1, 20).map(lambda count: 16 * count), st.integers(1, 40) | st.integers(1, 5000)


@given(st.builds(Sizes, counts, counts, counts, counts, sides, sides, counts))
def test_every_size_gets_a_variant_that_the_gpu_can_run(sizes):
    assert isinstance(choose(sizes, A100), Mma)
    variant = choose(sizes, H100)
    assert sizes.height % variant.height == 0
    if isinstance(variant, Wgmma):
        assert sizes.width % variant.depth == 0
        assert variant.stages >= 3 and variant.shared_bytes <= H100.shared_bytes


@pytest.mark.parametrize("block", [(2, 3), (32, 32)], ids=str)
def test_one_operand_for_the_whole_batch(device, block):
    sparse = operand((3, 4, 2), block, 5, torch.float16, device)
    dense = dense_for(sparse, 16)
    assert_product(sparse, dense[:1].expand_as(dense))
    assert_product(sparse, dense[:, :1].expand_as(dense))
    assert_product(sparse, dense.transpose(0, 1).contiguous().transpose(0, 1))
    assert_product(BatchedBSR(*(part[:1].expand_as(part) for part in sparse[:3]), sparse.shape), dense)


@pytest.mark.parametrize("side", [2, 16, 20])
def test_only_stored_blocks_meet_non_finite_values(device, side):
    matrices = torch.eye(2, device=device).kron(torch.ones(side, side, device=device))[None].half()
    dense = torch.ones(1, 2 * side, 8, device=device).half()
    dense[:, side:] = math.nan
    product = bmm(impl.to_sparse_bsr(matrices, side), dense)
    assert product[0, :side].unique().tolist() == [side] and product[0, side:].isnan().all()


@pytest.mark.parametrize("side", [1, 16])
def test_halves_accumulate_in_float32(device, side):
    matrices = torch.eye(side, device=device).repeat(1, 1, 398).bfloat16()
    product = bmm(impl.to_sparse_bsr(matrices, side), matrices.new_ones(1, 398 * side, 8))
    assert product.unique().tolist() == [398]


def test_a_native_tensor_gets_its_gradient(device):
    matrices = torch.tensor([[[1.0, 0], [0, 2]], [[0, 3], [4, 0]]], device=device).kron(torch.ones(2, 3, device=device))
    sparse, dense = impl.to_sparse_bsr(matrices, (2, 3)).requires_grad_(), integers(2, 6, 5, device=device)
    product = bmm(sparse, dense)
    assert torch.equal(product, matrices @ dense)
    (gradient,) = torch.autograd.grad(product.sum(), sparse)
    assert torch.equal(gradient.to_dense(), (matrices != 0) * dense.sum(2)[:, None])


def test_second_derivatives(device):
    sparse = operand((2, 3, 2), (2, 3), 3, torch.float64, device)
    leaves = sparse.values.requires_grad_(), dense_for(sparse, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda v, d: bmm(sparse._replace(values=v), d), leaves, fast_mode=True)


def test_autocast_treats_it_as_torch_bmm(device):
    sparse = operand((2, 3, 2), (2, 3), 3, device=device)
    dense = dense_for(sparse, 8)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(bmm(sparse, dense), torch.bmm(to_dense(sparse).float(), dense))


def test_meta_tensors_give_the_shape():
    sparse = operand((2, 3, 2), (4, 5), 3, device="meta")
    product = bmm(sparse, dense_for(sparse, 7))
    assert (product.shape, product.is_meta) == ((2, 12, 7), True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_size(device, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(bmm, backend=counter, fullgraph=True, dynamic=True)
    for grid, block, nnz, columns in [((4, 5, 7), (2, 3), 11, 9), ((2, 3, 6), (16, 32), 30, 8)]:
        sparse = operand(grid, block, nnz, device=device)
        leaves = sparse.values.requires_grad_(), dense_for(sparse, columns).requires_grad_()
        results = [function(sparse, leaves[1]) for function in (compiled, bmm)]
        torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), leaves)) for out in results], rtol=0, atol=0)
    assert counter.frame_count == 1


BLOCKS = traceable(torch.ones(2, 4, 6).to_sparse_bsr((2, 3)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": torch.ones(2, 4, 2, 4)}, ValueError, r"blocks of shape \(2, 4\) do not tile .* \(4, 6\)"),
        ({"values": torch.ones(2, 4, 0, 3)}, ValueError, "do not tile"),
        ({"values": torch.ones(2, 4, 2, 3, 1)}, ValueError, "no dense dimensions"),
        ({"values": torch.ones(2, 4, 1, 3)}, ValueError, r"crow_indices must have shape \(2, 5\)"),
        ({"values": BLOCKS.values.half()}, TypeError, "float16 and torch.float32"),
        ({"crow_indices": BLOCKS.crow_indices.int()}, TypeError, "share a dtype"),
        ({"crow_indices": BLOCKS.crow_indices.flip(1)}, IndexError, "crow_indices of matrix 0"),
        ({"col_indices": BLOCKS.col_indices + 1}, IndexError, "column index 2 is out of range for size 2"),
    ],
)
def test_mismatches_are_named(change, error, message):
    with pytest.raises(error, match=message):
        bmm(BLOCKS._replace(**change), torch.ones(2, 6, 1))


BAD_INDICES = {
    "[0, 1, 2], [0, -1], 16, 8": "column index",
    "[0, 1, 2], [2**40, 0], 2, 8": "column index",
    "[0, 9, 2], [0, 1], 16, 8": "crow_indices",
    "[0, 1, 1], [0, 1], 2, 0": "crow_indices",
}
BAD_PROGRAM = """
import torch, impl
crow, col, side, columns = {}
with torch.device("cuda"):
    parts = torch.tensor([crow]), torch.tensor([col]), torch.ones(1, 2, side, side).half()
    impl.bmm(impl.BatchedBSR(*parts, (1, 2 * side, 2 * side)), torch.ones(1, 2 * side, columns).half())
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_bad_indices_trip_a_device_assertion():
    def run(case):  # an assertion ruins the CUDA context, so each needs a process
        program = BAD_PROGRAM.format(case)
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120).stderr

    with ThreadPoolExecutor() as pool:
        for printed, message in zip(pool.map(run, BAD_INDICES), BAD_INDICES.values()):
            assert "device-side assert" in printed
            assert re.search(f"impl.bmm: .*{message}.*out of range", printed)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [4, 32])
def test_graph_replay_follows_new_blocks(side):
    """Capture fails on any copy to the host, so this also shows that there is none, forwards or backwards."""
    sparse, other = (operand((3, 6, 7), (side, side), 20, torch.float16, "cuda") for _ in range(2))
    dense, graph = dense_for(sparse, 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leaves = sparse.values.detach().requires_grad_(), dense.detach().requires_grad_()
        product = bmm(sparse._replace(values=leaves[0]), leaves[1])
        _, to_dense_operand = torch.autograd.grad(product.sum(), leaves)
    for captured, new in zip(sparse[:3], other):
        captured.copy_(new)
    graph.replay()
    assert torch.equal(product, (to_dense(other) @ dense.double()).half())
    assert torch.equal(to_dense_operand, (to_dense(other).mT @ torch.ones_like(product).double()).half())


@pytest.mark.gpu
def test_a_chain_of_overlapping_launches():
    """Each kernel starts before the last has ended, and reads its output."""
    shift = impl.to_sparse_bsr(torch.eye(4096, device="cuda").roll(64, 0)[None].half(), 64)
    x, graph = torch.randn(1, 4096, 1024, device="cuda").half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(30):
            y = bmm(shift, y)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x.roll(30 * 64, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("side", [8, 16])
def test_offsets_past_32_bits(side):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    count, columns = 2**20 // side + 1, 2048
    dense = torch.zeros(1, count * side, columns, dtype=torch.float16, device="cuda")
    dense[0, -side:] = last = integers(side, columns, dtype=dense.dtype, device="cuda")
    crow, col = (torch.arange(count + 1, device="cuda") // count)[None], torch.tensor([[count - 1]], device="cuda")
    values = torch.eye(side, dtype=dense.dtype, device="cuda")[None, None]
    product = bmm(BatchedBSR(crow, col, values, (1, count * side, count * side)), dense)
    assert torch.equal(product[0, -side:], last) and not product[0, :side].any()
    sampled = torch.ops.impl.sampled_bsr(crow, col, product, dense, side, side)
    assert torch.equal(sampled[0, 0], (last.double() @ last.double().t()).half())
