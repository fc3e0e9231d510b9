"""Every kernel variant, and the rule that chooses among them. Sums of small whole numbers must come out exact."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import impl
from impl.cuda import DeviceInfo, device_info
from impl.semi_structured import tiles
from impl.semi_structured.epilogue import ACTIVATIONS, result_dtype
from impl.semi_structured.hardware import KERNEL_DTYPES
from impl.semi_structured.kernels.launch import prepare
from impl.semi_structured.kernels.plan import FEW_ROWS, Plan, choose
from impl.semi_structured.kernels.variants import MMA_VARIANTS, WGMMA_VARIANTS, Mma, Wgmma

H100 = DeviceInfo((9, 0), 132, 232448)
A100 = DeviceInfo((8, 0), 108, 166912)
RTX_4090 = DeviceInfo((8, 9), 128, 101376)
TRANSPOSING = [variant for variant in WGMMA_VARIANTS if variant.can_transpose]
dtypes = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
sizes = st.integers(1, 300) | st.integers(1, 70_000)


@given(sizes, sizes, sizes, st.sampled_from(KERNEL_DTYPES), st.sampled_from([H100, A100, RTX_4090]))
def test_every_shape_gets_a_plan_that_the_gpu_can_run(rows, features, groups, dtype, gpu):
    variant, split, paired = choose(rows, features, 4 * groups, dtype, gpu)
    assert variant.shared_bytes(dtype) <= gpu.shared_bytes
    assert isinstance(variant, Wgmma) == (gpu is H100 and rows > FEW_ROWS)
    assert split == 1 or (variant.can_split(split) and not paired)
    assert not paired or rows >= variant.rows


def test_every_variant_is_chosen_for_some_shape():
    chosen = {
        choose(rows, features, 4096, dtype, gpu).variant
        for dtype in (torch.float16, torch.float8_e4m3fn)
        for rows in (1, 16, 32, 64, 96, 128, 192, 256, 320, 512, 768, 1024)
        for features in (1024, 4096, 5120, 14336, 28672)
        for gpu in (H100, A100)
    }
    assert chosen == {*MMA_VARIANTS, *WGMMA_VARIANTS}


def whole_numbers(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device="cuda", dtype=torch.int8).to(dtype)


def among_poison(x, offset):
    """A copy with padded rows. All that surrounds it would spoil a sum that it entered."""
    stride = x.shape[1] + -x.shape[1] % 16 + 16
    room = x.new_full((offset + (len(x) + 1) * stride,), float("nan") if x.is_floating_point() else 99)
    return room.as_strided(x.shape, (stride, 1), offset).copy_(x)


def plans_of(variant, rows):
    yield Plan(variant)
    if isinstance(variant, Wgmma):
        yield from (Plan(variant, split) for split in (2, 3, 4, 8) if variant.can_split(split))
        if rows >= variant.rows:
            yield Plan(variant, paired=True)


def skip_unless_runnable(variant, dtype):
    gpu = device_info(0)
    if variant.shared_bytes(dtype) > gpu.shared_bytes or not (isinstance(variant, Mma) or gpu.capability == (9, 0)):
        pytest.skip("this GPU cannot run the variant")


def check_plans(plans, rows, features, columns, dtype, activation=None, offset=0, transposed=False):
    x, bias = whole_numbers(rows, columns, dtype=dtype), whole_numbers(features, 2, dtype=result_dtype(dtype))[:, 1]
    weight = impl.prune_2_4(whole_numbers(*((columns, features) if transposed else (features, columns)), dtype=dtype))
    alpha, factor = 1 if dtype == torch.int8 else 0.25, weight if transposed else weight.t()
    expected = ACTIVATIONS[activation](alpha * x.double() @ factor.double() + bias).to(result_dtype(dtype))
    x, packed = among_poison(x, offset), tiles.pack(weight)
    tolerance = {} if activation in ("gelu", "silu") else {"rtol": 0, "atol": 0}
    for plan in plans:
        got = prepare(x.shape, features, dtype, x.device, plan, transposed=transposed)(
            x, *packed, bias, activation, alpha
        )
        torch.testing.assert_close(got, expected, **tolerance, msg=lambda text, plan=plan: f"{plan}: {text}")
        got.fill_(77)  # or the next result, in the same memory, could be right without being written


@pytest.mark.gpu
@dtypes
@pytest.mark.parametrize("variant", [*MMA_VARIANTS, *WGMMA_VARIANTS], ids=lambda variant: "-".join(map(str, variant)))
def test_variant_with_tails(variant, dtype):
    skip_unless_runnable(variant, dtype)
    rows, features = variant.block_rows, variant.block_features
    more_than_a_ring = (variant.stages * getattr(variant, "teams", 1) + 3) * tiles.tile_columns(dtype)
    shapes = [(1, 1, 4), (rows, features, 256), (rows - 1, features + 2, 36), (rows + 3, 2 * features + 1, 388)]
    for shape, activation in zip([*shapes, (rows + 1, 70, more_than_a_ring + 4)], [None, "gelu", "silu", "relu", None]):
        activation = "relu" if activation and dtype == torch.int8 else activation
        check_plans(plans_of(variant, shape[0]), *shape, dtype, activation, offset=shape[0] % 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", TRANSPOSING, ids=lambda variant: "-".join(map(str, variant)))
def test_transposed_variant_with_tails(variant, dtype):
    skip_unless_runnable(variant, dtype)
    rows, features = variant.block_rows, variant.block_features
    more_than_a_ring = (variant.stages + 3) * tiles.TILE_ROWS
    shapes = [(1, 4, 1), (rows, features, 256), (rows - 1, features + 4, 37), (rows + 3, 72, more_than_a_ring + 1)]
    for shape, activation in zip(shapes, [None, None, "relu", None]):
        check_plans(plans_of(variant, shape[0]), *shape, dtype, activation, offset=shape[0] % 2, transposed=True)


@pytest.mark.gpu
def test_chosen_transposed_plan_at_any_shape():
    skip_unless_runnable(WGMMA_VARIANTS[0], torch.bfloat16)

    @given(st.integers(1, 40) | st.integers(1, 3000), st.integers(1, 1500), st.integers(1, 6000))
    def matches(rows, groups, columns):
        check_plans([None], rows, 4 * groups, columns, torch.bfloat16, transposed=True)

    matches()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 600, 5000])
def test_a_training_step_keeps_no_dense_weight(rows):
    dense, x = impl.prune_2_4(whole_numbers(1024, 2048)), whole_numbers(rows, 2048).requires_grad_()
    sparse, upstream = impl.to_sparse_semi_structured(dense), whole_numbers(rows, 1024)
    torch.autograd.grad(F.linear(x, dense), x, upstream)  # cuBLAS takes its workspace in the backward's thread
    before = torch.cuda.memory_allocated()
    y = F.linear(x, sparse)
    (gradient,) = torch.autograd.grad(y, x, upstream)
    assert torch.cuda.memory_allocated() - before < y.nbytes + gradient.nbytes + dense.nbytes
    assert torch.equal(gradient, (upstream.double() @ dense.double()).half())


@pytest.mark.gpu
@pytest.mark.parametrize("variant", WGMMA_VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
@pytest.mark.parametrize("tail", [2, 8], ids=["plain stores", "outbox"])
def test_persistent_blocks_take_many_patches(variant, tail):
    skip_unless_runnable(variant, torch.float16)
    features = 2048 + 3 * variant.block_features + tail  # a second, narrower band
    rows = 300 * variant.block_features // features * variant.rows + 5
    check_plans([Plan(variant), Plan(variant, paired=True)], rows, features, 196, torch.float16)


@pytest.mark.gpu
@dtypes
def test_chosen_plan_at_any_shape(dtype):
    @given(st.integers(1, 40) | st.integers(1, 3000), st.integers(1, 6000), st.integers(1, 1500))
    def matches(rows, features, groups):
        check_plans([None], rows, features, 4 * groups, dtype)

    matches()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 64, 700])
def test_a_chain_of_overlapping_launches(rows):
    """Each kernel starts before the last has ended, and reads its output. The weight is rewritten in between."""
    size = 4096
    shifts = [torch.eye(size, device="cuda", dtype=torch.float16).roll(shift, 0) for shift in (1, 2)]
    sources = [impl.to_sparse_semi_structured(shift) for shift in shifts]
    weight, x = sources[0].clone(), torch.randn(rows, size, device="cuda", dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for step in range(30):
            y = F.linear(y, weight.copy_(sources[step // 5 % 2]) if step % 5 == 0 else weight)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x.roll(45, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_threads_on_their_own_streams(rows):
    dense = impl.prune_2_4(whole_numbers(200, 256))
    sparse, agreed = impl.to_sparse_semi_structured(dense), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                torch.cuda._sleep(100_000)  # a launch on another stream would run before x is written
                x = whole_numbers(rows, 256)
                agreed.append(torch.equal(F.linear(x, sparse), F.linear(x, dense)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 60


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_no_dense_weight_is_made(rows):
    sparse, x = impl.to_sparse_semi_structured(impl.prune_2_4(whole_numbers(1024, 2048))), whole_numbers(rows, 2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = F.linear(x, sparse)
    assert torch.cuda.max_memory_allocated() - before == y.nbytes


def test_a_dispatch_mode_sees_the_op(device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    x = torch.zeros(4, 8, device=device, dtype=torch.float16)
    sparse = impl.to_sparse_semi_structured(x)
    with Watch():
        F.linear(x, sparse)
    assert seen == ["impl.semi_structured_linear.default"]


def test_the_op_refuses_tensors_of_another_weight(device):
    x = torch.zeros(4, 8, device=device, dtype=torch.float16)
    packed, _, backend = impl.to_sparse_semi_structured(x).operands()
    with pytest.raises(RuntimeError, match=r"weight of shape \(65, 8\) needs"):
        torch.ops.impl.semi_structured_linear(x, packed, [65, 8], backend)


@pytest.mark.gpu
@pytest.mark.parametrize("large", ["input and output", "weight"])
def test_past_two_to_the_31_elements(large):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    rows, features, columns = (2**22 + 512, 512, 512) if large != "weight" else (24, 2**20 + 512, 4096)
    # The last 512 rows differ from all the others, so an offset that wraps around reads or writes the wrong ones.
    x, last_rows = whole_numbers(1, columns).repeat(rows, 1), whole_numbers(min(rows, 512), columns)
    x[-512:] = last_rows
    first, last = (impl.prune_2_4(whole_numbers(512, columns)) for _ in range(2))
    copies = features // 512 - 1
    packed = [torch.cat([head] * copies + [tail]) for head, tail in zip(tiles.pack(first), tiles.pack(last))]
    assert max(x.numel(), packed[0].numel()) > 2**31
    expected = (last_rows.double() @ last.double().t()).half()
    for plan in (None, Plan(MMA_VARIANTS[-1])):
        y = prepare(x.shape, features, x.dtype, x.device, plan)(x, *packed, None, None, 1.0)
        assert torch.equal(y[-512:, -512:], expected)
        y[-512:].zero_()
        del y
