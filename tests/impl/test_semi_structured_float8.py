"""Float8 weights: `scaled_linear`, its kernels, and layers that round their own input.

Operands are small whole numbers and scales are powers of two, so results must be equal.
"""

import copy
import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import impl
from impl.cuda import device_info
from impl.semi_structured import tiles
from impl.semi_structured.format import FLOAT8, SCALED_DTYPES, quantize_rows
from impl.semi_structured.hardware import has_product_kernel
from impl.semi_structured.kernels import quantize
from impl.semi_structured.kernels.launch import prepare
from impl.semi_structured.kernels.plan import Plan
from impl.semi_structured.kernels.variants import MMA_VARIANTS, WGMMA_VARIANTS, Wgmma


def whole_numbers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).float()


def powers_of_two(*shape, device="cpu"):
    return 2.0 ** whole_numbers(*shape, device=device)


def operands(rows, features, columns, device="cpu"):
    """x, the dense weight, their scales and a bias."""
    x, weight = whole_numbers(*rows, columns, device=device), whole_numbers(features, columns, device=device)
    scales = powers_of_two(*rows, 1, device=device), powers_of_two(features, device=device)
    return x.to(FLOAT8), impl.prune_2_4(weight.to(FLOAT8)), *scales, whole_numbers(features, device=device)


def reference(x, weight, x_scale, weight_scale, bias):
    return F.linear(x.double(), weight.double()) * weight_scale.flatten() * x_scale + bias


def bits(tensor):
    return tensor.view(torch.uint8)


def test_every_value_survives_packing_and_saving(device):
    values = torch.arange(256, dtype=torch.uint8, device=device)
    dense = torch.stack([F.pad(values[:, None], (place, 3 - place)).flatten() for place in range(4)]).view(FLOAT8)
    sparse, file = impl.to_sparse_semi_structured(dense), io.BytesIO()
    torch.save(sparse, file)
    for twin in (sparse, torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        assert twin.dtype == FLOAT8
        torch.testing.assert_close(twin.to_dense().float(), dense.float(), rtol=0, atol=0, equal_nan=True)


def test_a_negative_zero_is_no_entry(device):
    dense = torch.tensor([[-0.0, 1, -0.0, 2]], device=device).to(FLOAT8)
    assert impl.to_sparse_semi_structured(dense).to_dense().float().tolist() == [[0, 1, 0, 2]]
    with pytest.raises(ValueError, match="not 2:4"):
        impl.to_sparse_semi_structured(torch.ones(1, 4, device=device).to(FLOAT8))


@pytest.mark.parametrize("out_dtype", SCALED_DTYPES, ids=str)
def test_any_shape(device, out_dtype):
    sizes = st.sampled_from([0, 1, 2, 7, 17, 65, 130])

    @given(st.lists(sizes, max_size=2), sizes, sizes, st.booleans(), st.booleans())
    def matches(rows, features, groups, one_x_scale, one_weight_scale):
        x, weight, x_scale, weight_scale, bias = operands(rows, features, 4 * groups, device)
        x_scale = powers_of_two(device=device) if one_x_scale else x_scale
        weight_scale = powers_of_two(1, 1, device=device) if one_weight_scale else weight_scale
        got = impl.scaled_linear(x, impl.to_sparse_semi_structured(weight), x_scale, weight_scale, bias, out_dtype)
        expected = reference(x, weight, x_scale, weight_scale, bias).to(out_dtype)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)

    matches()


@pytest.mark.parametrize("rows", [1, 40, 600])
def test_a_long_sum_keeps_its_small_terms(device, rows):
    """Hopper's tensor cores alone would stop adding ones at about 2^14."""
    columns = 2**16 if device == "cuda" else 2**10
    weight = impl.prune_2_4(torch.ones(256, columns, device=device).to(FLOAT8))
    x, one = torch.ones(rows, columns, device=device).to(FLOAT8), torch.ones(1, device=device)
    y = impl.scaled_linear(x, impl.to_sparse_semi_structured(weight), one, one, out_dtype=torch.float32)
    assert y.unique().tolist() == [columns / 2]


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [torch.rand, torch.randn], ids=["rand", "randn"])
@pytest.mark.parametrize(("rows", "columns"), [(16, 4096), (256, 8192), (4096, 14336)])
def test_sums_are_nearly_as_accurate_as_dense_ones(draw, rows, columns):
    assert has_product_kernel(torch.device("cuda", 0), FLOAT8) or pytest.skip("this GPU has no float8 tensor cores")
    torch.manual_seed(0)
    x, weight = (
        draw(rows, columns, device="cuda").to(FLOAT8),
        impl.prune_2_4(draw(512, columns, device="cuda")).to(FLOAT8),
    )
    one, expected = torch.ones((), device="cuda"), x.double() @ weight.double().t()
    limit = 4 * relative_error(torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.float32), expected)
    sparse = impl.to_sparse_semi_structured(weight)
    assert relative_error(impl.scaled_linear(x, sparse, one, one, out_dtype=torch.float32), expected) <= limit
    for variant in (MMA_VARIANTS[0], *filter(lambda each: can_run(each, fast_accum=False), WGMMA_VARIANTS)):
        product = prepare(x.shape, 512, FLOAT8, x.device, Plan(variant), torch.float32)
        assert relative_error(product(x, *sparse.packed(), None, None, 1.0, (one, one)), expected) <= limit, variant


@pytest.mark.gpu
def test_fast_accum_reaches_the_kernel():
    if device_info(0).capability != (9, 0):
        pytest.skip("only Hopper is known to lose these terms")
    layer, x = nn.Linear(2**16, 4096, False, "cuda"), torch.ones(1024, 2**16, device="cuda")
    layer.weight.data = impl.prune_2_4(torch.ones_like(layer.weight))
    weight, one = impl.to_sparse_semi_structured(layer.weight.to(FLOAT8)), x[0, 0]
    assert impl.scaled_linear(x.to(FLOAT8), weight, one, one, fast_accum=True).max() < 0.9 * 2**15
    assert impl.sparsify(copy.deepcopy(layer), dtype=FLOAT8)(x).min() > 0.999 * 2**15
    assert impl.sparsify(layer, dtype=FLOAT8, fast_accum=True)(x).max() < 0.9 * 2**15


def can_run(variant, fast_accum):
    return variant.runs_on(device_info(0), FLOAT8) and (
        fast_accum or not isinstance(variant, Wgmma) or variant.can_promote
    )


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("variant", [*MMA_VARIANTS, *WGMMA_VARIANTS], ids=lambda variant: "-".join(map(str, variant)))
def test_variant_with_tails(variant, fast_accum):
    gpu = torch.device("cuda", 0)
    assert has_product_kernel(gpu, FLOAT8) or pytest.skip("this GPU has no float8 tensor cores")
    rows, features = variant.block_rows, variant.block_features
    long = 128 * (variant.stages * getattr(variant, "teams", 1) + 19) + 4
    shapes = [(1, 1, 4), (rows, features, 256), (rows - 1, features + 2, 36), (rows + 3, 2 * features + 1, long)]
    for (rows, features, columns), out_dtype in zip(shapes, itertools.cycle(SCALED_DTYPES)):
        plans = [Plan(variant)]
        if isinstance(variant, Wgmma):
            plans += [Plan(variant, split) for split in (2, 3, 4, 8) if variant.can_split(split)]
            plans += [Plan(variant, paired=True)] if rows >= variant.rows else []
        x, weight, *scales, bias = operands([rows], features, columns, gpu)
        expected = reference(x, weight, *scales, bias).relu().to(out_dtype)
        for plan in plans if can_run(variant, fast_accum) else [None]:
            product = prepare(x.shape, features, FLOAT8, gpu, plan, out_dtype, fast_accum=fast_accum)
            got = product(x, *tiles.pack(weight), bias.to(out_dtype), "relu", 1.0, scales)
            torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=lambda text, plan=plan: f"{plan}: {text}")
            got.fill_(77)  # or the next result, in the same memory, could be right without being written


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 14336, 4096), (256, 4096, 4100), (3000, 5000, 1024), (3000, 5000, 8324)])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("fast_accum", [False, True])
def test_chosen_plan_on_large_operands(shape, out_dtype, fast_accum):
    x, weight, *others = operands(shape[:1], *shape[1:], "cuda")
    got = impl.scaled_linear(x, impl.to_sparse_semi_structured(weight), *others, out_dtype, fast_accum=fast_accum)
    assert torch.equal(got, reference(x, weight, *others).to(out_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", SCALED_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(6, 4), (7, 36), (2, 3, 4100), (600, 1028), (6, 40000)])
def test_the_rounding_kernel_gives_torchs_bits(dtype, shape):
    room = torch.randn(*shape[:-1], shape[-1] + 9, device="cuda", dtype=dtype)
    rows = room.view(-1, room.shape[-1])
    rows[0], rows[1, 2], rows[2, 3] = 0, float("nan"), float("inf")
    rows[3] *= torch.finfo(dtype).smallest_normal
    for x in (room[..., 1:-8], room[..., 1:-8].contiguous()):
        rounded, scale = quantize.prepare(x.shape, dtype, x.device)(x)
        expected, expected_scale = quantize_rows(x)
        torch.testing.assert_close(
            (rounded.float(), scale), (expected.float(), expected_scale), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("fast_accum", [False, True])
def test_gradients_of_the_dense_operands(device, fast_accum):
    x, weight, *others = operands([2, 3], 5, 8, device)
    leaves = [tensor.requires_grad_() for tensor in (x.float(), *others)]
    got = impl.scaled_linear(
        leaves[0].to(FLOAT8), impl.to_sparse_semi_structured(weight), *others, torch.float32, fast_accum=fast_accum
    )
    upstream = F.one_hot(torch.randint(5, (2, 3), device=device), 5).float()  # so that e4m3 holds x's gradient
    gradients = [torch.autograd.grad(y, leaves, upstream) for y in (got, reference(leaves[0], weight, *others))]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_scaled_linear_compiles_whole(device):
    torch.compiler.reset()
    compiled = torch.compile(impl.scaled_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 50):
        x, weight, *others = operands([rows], 20, 36, device)
        got = compiled(x, impl.to_sparse_semi_structured(weight), *others)
        assert torch.equal(got, reference(x, weight, *others).bfloat16())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(3, 8)}, RuntimeError, "x of dtype torch.float8_e4m3fn, got torch.float32"),
        ({"x": torch.ones(3, 12).to(FLOAT8)}, RuntimeError, r"takes 8 input features.*\(3, 12\)"),
        ({"weight": torch.zeros(8, 8).to(FLOAT8)}, TypeError, "from to_sparse_semi_structured"),
        ({"weight": impl.to_sparse_semi_structured(torch.zeros(8, 8))}, RuntimeError, "weight of dtype"),
        ({"weight": impl.to_sparse_semi_structured(torch.zeros(8, 8).to(FLOAT8)).t()}, RuntimeError, "transpose"),
        ({"x_scale": torch.ones(3)}, RuntimeError, r"x_scale must be float32, with shape \(3, 1\)"),
        ({"x_scale": 2.0}, TypeError, "tensor as x_scale, got float"),
        ({"weight_scale": torch.ones(8).half()}, RuntimeError, "weight_scale must be float32.*float16"),
        ({"weight_scale": torch.ones(8, device="meta")}, RuntimeError, "weight_scale is on meta"),
        ({"bias": torch.ones(7)}, RuntimeError, r"bias .* shape \(8,\)"),
        ({"out_dtype": FLOAT8}, ValueError, "out_dtype cannot be"),
    ],
)
def test_misuse_names_its_cause(change, error, message):
    x, weight, x_scale, weight_scale, _ = operands([3], 8, 8)
    sparse = impl.to_sparse_semi_structured(weight)
    with pytest.raises(error, match=message):
        impl.scaled_linear(**{"x": x, "weight": sparse, "x_scale": x_scale, "weight_scale": weight_scale} | change)


def test_a_product_without_scales_says_what_to_call(device):
    x, weight, *_ = operands([3], 8, 8, device)
    with pytest.raises(RuntimeError, match=r"call impl\.scaled_linear"):
        F.linear(x, impl.to_sparse_semi_structured(weight))


@pytest.mark.parametrize("dtype", SCALED_DTYPES, ids=str)
@pytest.mark.parametrize("rows", [3, 70])
def test_a_layer_rounds_its_input_and_passes_gradients_straight_through(device, dtype, rows):
    torch.manual_seed(0)
    layer = nn.Linear(260, 100, device=device, dtype=dtype)
    weight, weight_scale = quantize_rows(impl.prune_2_4(layer.weight.detach()))
    impl.sparsify(layer, prune=True, dtype=FLOAT8)
    assert (layer.weight.dtype, layer.weight.packed_values.dtype) == (dtype, FLOAT8)
    assert torch.equal(layer.weight.to_dense(), (weight.float() * weight_scale).to(dtype))

    x = torch.randn(rows, 260, device=device, dtype=dtype, requires_grad=True)
    rounded, x_scale = quantize_rows(x.detach())
    y = layer(x)
    expected = reference(rounded, weight, x_scale, weight_scale, layer.bias).to(dtype)
    torch.testing.assert_close(y, expected, rtol=8e-3, atol=3e-3)
    torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], y @ layer.weight.to_dense())


def test_a_layer_keeps_its_bits_through_copies_and_checkpoints(device):
    layer, file = impl.sparsify(nn.Linear(36, 20), prune=True, dtype=FLOAT8), io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = impl.sparsify(nn.Linear(36, 20, device=device), prune=True, dtype=FLOAT8, fast_accum=True)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (loaded, copy.deepcopy(layer).to(device, torch.bfloat16)):
        for ours, theirs in zip(twin.weight.packed(), layer.weight.packed(), strict=True):
            assert torch.equal(bits(ours).cpu(), bits(theirs))
