"""The subclass as a stand-in for a dense weight. Operands are small whole numbers, so results must be equal."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import impl
from impl import SemiStructuredTensor, prune_2_4, to_sparse_semi_structured
from impl.semi_structured import eager, fallback, hardware

DTYPES = [torch.float16, torch.bfloat16, torch.int8, torch.float32]
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
backends = pytest.mark.parametrize("backend", ["native", "cusparselt"])
N, K = 100, 36


def maker(device="cpu", dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randint(-2, 3, shape, generator=generator).to(device, dtype)


def assert_same(got, expected):
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got.cpu().double(), expected.cpu().double(), rtol=0, atol=0)
    strides = [(ours, theirs) for size, ours, theirs in zip(got.shape, got.stride(), expected.stride()) if size > 1]
    assert got.numel() == 0 or all(ours == theirs for ours, theirs in strides)


# Each takes a maker of dense tensors and an (N, K) weight.
USES = {
    "2-D input": lambda new, w: F.linear(new(5, K), w),
    "1-D input": lambda new, w: F.linear(new(K), w, new(N)),
    "keywords": lambda new, w: F.linear(input=new(2, K), weight=w, bias=new(N)),
    "input with a step": lambda new, w: F.linear(new(5, 2 * K)[:, ::2], w),
    "padded rows": lambda new, w: F.linear(new(70, K + 12)[:, :K], w),
    "expanded input": lambda new, w: F.linear(new(1, K).expand(9, K), w),
    "odd offset": lambda new, w: F.linear(new(5 * K + 1)[1:].view(5, K), w),
    "transposed 3-D input": lambda new, w: F.linear(new(3, 5, K).transpose(0, 1), w, new(N)),
    "empty batch": lambda new, w: F.linear(new(2, 0, K), w, new(N)),
    "strided bias": lambda new, w: F.linear(new(5, K), w, new(3 * N)[1::3]),
    "expanded bias": lambda new, w: F.linear(new(5, K), w, new(1).expand(N)),
    "broadcast bias": lambda new, w: F.linear(new(5, K), w, new(5, 1)),
    "transposed weight": lambda new, w: F.linear(new(5, N), w.t(), new(K)),
    "weight as the input": lambda new, w: F.linear(w, new(7, K), new(7)),
    "x @ W.t()": lambda new, w: new(2, 3, 5, K) @ w.t(),
    "x @ W": lambda new, w: new(5, N) @ w,
    "W @ x": lambda new, w: w @ new(K, 5),
    "W.T @ x": lambda new, w: w.T @ new(N, 5),
    "W @ vector": lambda new, w: w @ new(K),
    "vector @ W": lambda new, w: new(N) @ w,
    "W @ batch": lambda new, w: w @ new(2, 3, K, 5),
    "batch of W @ x": lambda new, w: w.expand(2, 1, N, K) @ new(3, K, 5),
    "matmul out": lambda new, w: torch.matmul(new(2, 5, K), w.mT, out=result_like(new(2, 5, N))),
    "mm": lambda new, w: torch.mm(new(5, K), w.transpose(0, 1)),
    "mm on the left": lambda new, w: w.mm(new(5, K).t()),
    "mm out": lambda new, w: torch.mm(w, new(K, 5), out=result_like(new(0))),
    "mv": lambda new, w: torch.mv(w, new(K)),
    "permute": lambda new, w: torch.mm(new(5, K), w.permute(1, 0)),
    "addmm": lambda new, w: torch.addmm(new(N), new(5, K), w.t(), alpha=2),
    "addmm with scalars": lambda new, w: torch.addmm(new(5, N), new(5, K), w.t(), beta=3, alpha=-2),
    "addmm on the left": lambda new, w: torch.addmm(new(5), w, new(K, 5), beta=-1, alpha=2),
    "addmm across": lambda new, w: torch.addmm(new(K), new(5, N), w, alpha=2),
    "addmm out": lambda new, w: torch.addmm(new(N), new(5, K), w.t(), beta=2, out=result_like(new(N, 5).t())),
    "addmm_": lambda new, w: result_like(new(5, N)).addmm_(new(5, K), w.t(), beta=2),
    "bmm": lambda new, w: torch.bmm(new(3, 5, K), w.t().expand(3, K, N)),
    "bmm on the left": lambda new, w: torch.bmm(w.unsqueeze(0), new(1, K, 5)),
    "bmm transposed": lambda new, w: torch.bmm(w.expand(3, N, K).mT, new(3, N, 5)),
    "baddbmm": lambda new, w: torch.baddbmm(new(5), w.expand(3, N, K), new(3, K, 5), alpha=2),
    "one of a batch": lambda new, w: w.expand(2, 1, N, K)[1].squeeze(0) @ new(K, 5),
    "new_ones": lambda new, w: w @ w.new_ones(K),
    "detach": lambda new, w: F.linear(new(5, K), w.detach()),
    "clone": lambda new, w: new(5, K) @ w.t().clone(),
    "contiguous": lambda new, w: new(5, K) @ w.t().contiguous(),
    "deepcopy": lambda new, w: F.linear(new(5, K), copy.deepcopy(w)),
    "to the CPU and back": lambda new, w: F.linear(new(5, K), w.cpu().to(w.device)),
}


def result_like(tensor):
    return tensor.int() if tensor.dtype == torch.int8 else tensor


@backends
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_use_matches_dense(device, backend, use):
    dense = prune_2_4(maker()(N, K))
    expected = use(maker(dtype=torch.float64), dense.double())
    for dtype in DTYPES:
        sparse = to_sparse_semi_structured(dense.to(device, dtype), backend=backend)
        for mode in MODES:
            with mode():
                got = use(maker(device, dtype), sparse)
            assert (got.dtype, got.device) == (torch.int32 if dtype == torch.int8 else dtype, sparse.device)
            assert_same(got, expected)


@backends
def test_any_shape_and_layout(device, backend):
    sizes = st.sampled_from([0, 1, 2, 7, 16, 63, 65, 130])

    @given(st.lists(st.integers(0, 5), max_size=3), sizes, sizes, st.sampled_from(DTYPES), st.booleans(), st.data())
    def matches(batch, features, groups, dtype, trainable, data):
        new, shape = maker(device, dtype), [*batch, 4 * groups]
        order = data.draw(st.permutations(range(len(shape))))
        x = new(*(shape[dim] for dim in order)).permute([order.index(dim) for dim in range(len(shape))])
        dense, bias = prune_2_4(new(features, 4 * groups)), new(features)
        sparse = nn.Parameter(to_sparse_semi_structured(dense, backend=backend), trainable and dtype != torch.int8)
        assert_same(F.linear(x, sparse, bias), F.linear(x.double(), dense.double(), bias.double()))
        assert_same(x @ sparse.t(), x.double() @ dense.double().t())

    matches()


def test_transposing_a_square_weight_is_not_silent(device):
    new = maker(device)
    dense, x = prune_2_4(new(64, 64)), new(64, 64)
    sparse = to_sparse_semi_structured(dense)
    assert sparse.t().packed_values is sparse.packed_values
    assert_same(F.linear(x, sparse.t()), x @ dense)
    assert_same(F.linear(x, sparse.t().t()), x @ dense.t())
    assert_same(sparse.t().to_dense(), dense.t())


def test_beta_zero_ignores_nan_and_alpha_comes_before_rounding(device):
    dense = prune_2_4(torch.full((8, 8), 256.0, device=device).half())
    nans = torch.full_like(dense, float("nan"))
    got = torch.addmm(nans, dense, to_sparse_semi_structured(dense).t(), beta=0, alpha=1 / 1024)
    assert got.unique().tolist() == [256]


@backends
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize("trainable", [False, True])
def test_activation_and_gradients(device, backend, activation, trainable):
    new = maker(device)
    x, dense, bias, grad = new(3, 5, K).transpose(0, 1) / 4, prune_2_4(new(N, K)), new(N), new(5, 3, N)
    sparse = nn.Parameter(to_sparse_semi_structured(dense, backend=backend), trainable)
    ours = [x.requires_grad_(), bias.requires_grad_(), sparse][: 2 + trainable]
    theirs = [tensor.detach().double().requires_grad_() for tensor in (x, bias, dense)]

    got = impl.linear(x, sparse, bias, activation=activation)
    expected = F.linear(theirs[0], theirs[2], theirs[1])
    expected = getattr(F, activation)(expected) if activation else expected
    got.backward(grad)
    expected.backward(grad.double())
    torch.testing.assert_close(got.double(), expected, rtol=2e-3, atol=1e-3)
    for our, their in zip(ours, theirs):
        torch.testing.assert_close(our.grad.double(), their.grad, rtol=2e-3, atol=3e-2)


@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
def test_first_and_second_derivatives(activation):
    new = maker(dtype=torch.float64)
    sparse = to_sparse_semi_structured(prune_2_4(new(3, 8)))

    def layer(x, bias):
        return impl.linear(x, sparse, bias, activation=activation)

    for x in (new(8), new(2, 8)):
        assert torch.autograd.gradcheck(layer, (x.requires_grad_(), new(3).requires_grad_()))
        assert torch.autograd.gradgradcheck(layer, (x, new(3).requires_grad_()))


@backends
def test_slower_path_in_several_slabs(device, backend, monkeypatch):
    monkeypatch.setattr(fallback, "_SLAB_ENTRIES", 1)
    monkeypatch.setattr(fallback, "_GPU_SLAB_BYTES", 1)
    for dtype in DTYPES:
        new = maker(device, dtype)
        dense = prune_2_4(new(300, 260))
        for ours, theirs in (
            (sparse := to_sparse_semi_structured(dense, backend=backend), dense),
            (sparse.t(), dense.t()),
        ):
            x, bias = new(3, theirs.shape[1]), new(len(theirs))
            assert_same(F.linear(x, ours, bias), F.linear(x.double(), theirs.double(), bias.double()))


@backends
def test_conversions_and_copies(device, backend):
    new = maker(device)
    dense, other = prune_2_4(new(N, K)), prune_2_4(new(N, K))
    sparse = to_sparse_semi_structured(dense, backend=backend)
    for dtype in DTYPES:
        converted = sparse.t().to(dtype)
        assert (type(converted), converted.dtype, converted.backend) == (SemiStructuredTensor, dtype, backend)
        assert torch.equal(converted.to_dense(), dense.t().to(dtype))
    for source in (other, to_sparse_semi_structured(other.cpu().float())):
        target = sparse.clone()
        view = target.t()
        assert target.copy_(source) is target
        assert torch.equal(view.to_dense(), other.t())
    assert torch.equal(sparse.to_dense(), dense)
    assert torch.equal(new(N, K).copy_(sparse), dense)
    assert f"shape=(100, 36), dtype=torch.float16, device='{dense.device}', backend='{backend}'" in repr(sparse)


def test_assigning_data_replaces_the_matrix(device):
    new = maker(device)
    weight, dense = nn.Parameter(to_sparse_semi_structured(prune_2_4(new(N, K)))), prune_2_4(new(8, 12))
    weight.data = to_sparse_semi_structured(dense, backend="cusparselt").t()
    assert torch.equal(weight.to_dense(), dense.t())


def test_function_transforms(device):
    new = maker(device)
    dense, x, tangent = prune_2_4(new(N, K)), new(5, K), new(5, K)

    def transformed(weight):
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, tangent), weight)).tangent
        layer = functools.partial(F.linear, weight=weight)
        return pushed, torch.vmap(layer)(x), torch.func.jacrev(layer)(x[0])

    torch.testing.assert_close(transformed(to_sparse_semi_structured(dense)), transformed(dense), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["checkpointed", "compiled", "counted"])
def test_other_ways_to_run_an_eager_backward(way, device):
    new = maker(device)
    dense, x, bias, upstream = prune_2_4(new(N, K)), new(5, K), new(N), new(5, N)

    def gradients(weight):
        leaves = x.clone().requires_grad_(), bias.clone().requires_grad_()
        run = functools.partial(checkpoint, F.linear, use_reentrant=False) if way == "checkpointed" else F.linear
        y = run(leaves[0], weight, leaves[1])
        compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
        with {"compiled": compiled, "counted": FlopCounterMode(display=False)}.get(way, contextlib.nullcontext()):
            y.backward(upstream)
        return [leaf.grad for leaf in leaves]

    torch.testing.assert_close(gradients(to_sparse_semi_structured(dense)), gradients(dense), rtol=0, atol=0)


def test_backward_notices_a_rewritten_weight(device):
    new = maker(device)
    sparse = to_sparse_semi_structured(prune_2_4(new(N, K)))
    y = F.linear(new(5, K).requires_grad_(), sparse)
    sparse.copy_(prune_2_4(new(N, K)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_sharing_a_model_shares_the_packed_tensors():
    weight = impl.sparsify(nn.Linear(8, 8), prune=True).share_memory().weight
    assert weight.packed_values.is_shared()
    assert weight.packed_metadata.is_shared()


def test_autocast(device):
    new = maker(device, torch.float32)
    dense, x, bias = prune_2_4(new(N, K)), new(5, K), new(N)
    with torch.autocast(device, torch.bfloat16):
        got, expected = F.linear(x, to_sparse_semi_structured(dense), bias), F.linear(x, dense, bias)
    assert got.dtype == torch.bfloat16
    assert_same(got, expected)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda new, w: w + 1, NotImplementedError, "aten.add.Tensor is not supported on a 2:4"),
        (lambda new, w: w[0], NotImplementedError, "aten.select"),
        (lambda new, w: w.mul_(2), NotImplementedError, "aten.mul_"),
        (lambda new, w: w.view(K, N), NotImplementedError, "changes the matrix"),
        (lambda new, w: w @ w.t(), NotImplementedError, "second 2:4 tensor"),
        (lambda new, w: F.linear(new(5, K + 4), w), RuntimeError, r"takes 36 input features.*\(5, 40\)"),
        (lambda new, w: F.linear(new(5, K).float(), w), RuntimeError, "torch.float16 and .* torch.float32"),
        (lambda new, w: F.linear(new(5, K), w, new(N).float()), RuntimeError, "bias .* torch.float32"),
        (lambda new, w: F.linear(new(5, K), w, new(N + 1)), RuntimeError, "101"),
        (lambda new, w: F.linear(new(5, K).to("meta"), w), RuntimeError, "expected one device"),
        (lambda new, w: torch.mm(new(2, 5, K), w.t()), RuntimeError, "mm needs a 2-D and a 2-D"),
        (lambda new, w: torch.mm(w, new(K, 5), out=new(N, 5).float()), RuntimeError, "out must have dtype"),
        (lambda new, w: impl.linear(new(5, K), w, activation="tanh"), ValueError, "unknown activation 'tanh'"),
        (lambda new, w: w.copy_(new(N, K).fill_(1)), ValueError, "not 2:4"),
        (lambda new, w: w.copy_(new(K, N)), RuntimeError, "cannot copy shape"),
        (lambda new, w: F.linear(new(5, K).to_sparse(), w), NotImplementedError, "only plain dense"),
        (lambda new, w: w.long(), ValueError, "cannot have dtype torch.int64"),
        (lambda new, w: setattr(w, "data", new(N, K)), RuntimeError, "must be a 2:4 tensor"),
    ],
)
def test_misuse_names_its_cause(device, misuse, error, message):
    new = maker(device)
    with pytest.raises(error, match=message):
        misuse(new, to_sparse_semi_structured(prune_2_4(new(N, K))))


def test_an_old_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any(hardware.has_sparse_cores(torch.device("cuda", 99), dtype) for dtype in DTYPES)
    assert len(caught) == 1
    assert "sm_75" in str(caught[0].message)


@pytest.mark.gpu
@backends
def test_an_old_gpu_gets_right_values(backend, monkeypatch):
    monkeypatch.setattr(hardware, "_is_recent_gpu", lambda device: False)
    monkeypatch.setattr(eager, "_layer", eager._layer.__wrapped__)  # it remembers what the real GPU can do
    new = maker("cuda")
    dense, x, bias = prune_2_4(new(N, K)), new(5, K), new(N)
    assert_same(F.linear(x, to_sparse_semi_structured(dense, backend=backend), bias), F.linear(x, dense, bias))


def test_sparsify_a_model(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 6), nn.Linear(6, 8))
    model.append(nn.Linear(8, 8))
    model[2].weight, model[5].weight = model[1].weight, model[0].weight
    twin = copy.deepcopy(model).to(device, torch.float64)
    for layer in twin[1:4]:
        layer.weight.data = prune_2_4(layer.weight)

    assert impl.sparsify(model, prune=True) is model
    assert [isinstance(layer.weight, SemiStructuredTensor) for layer in model] == [0, 1, 1, 1, 0, 0]
    assert model[1].weight is model[2].weight
    tokens = torch.arange(8, device=device)
    torch.testing.assert_close(model.to(device, torch.float64)(tokens), twin(tokens))


def test_sparsify_changes_nothing_when_it_refuses():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].weight.data = prune_2_4(model[0].weight)
    with pytest.raises(ValueError, match="layer '1': the weight is not 2:4"):
        impl.sparsify(model)
    assert type(model[0].weight) is nn.Parameter
    impl.sparsify(model, where=lambda name, layer: name == "0")
    assert [type(layer.weight) for layer in model] == [SemiStructuredTensor, nn.Parameter]


def test_sparsified_transformer_layer(device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    for linear in (layer.linear1, layer.linear2, layer.self_attn.out_proj):
        linear.weight.data = prune_2_4(linear.weight)
    x = torch.randn(2, 5, 16, device=device)
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(impl.sparsify(layer)(x), expected, rtol=1e-4, atol=1e-4)
