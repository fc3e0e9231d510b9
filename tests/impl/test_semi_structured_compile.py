"""The subclass under `torch.compile` and `torch.export`, with the models that once broke other 2:4 tensors."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F

import impl

backends = pytest.mark.parametrize("backend", ["native", "cusparselt"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A cached graph would hide a change to a fake or a backward."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(fx_graph_cache=False):
        yield


def whole_numbers(*shape, device):
    return torch.randint(-1, 2, shape, device=device, dtype=torch.float16)


class Contiguous(nn.Module):
    def forward(self, x):
        return x.contiguous()


def twins(device, *layers, backend="native"):
    """A dense model and its sparse copy. Its sums are small whole numbers, so the two must agree exactly."""
    torch.manual_seed(0)
    dense = nn.Sequential(*layers).to(device, torch.float16).requires_grad_(False)
    for parameter in dense.parameters():
        values = whole_numbers(*parameter.shape, device=device)
        parameter.copy_(impl.prune_2_4(values) if values.dim() == 2 else values)
    return dense, impl.sparsify(copy.deepcopy(dense), backend=backend)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)


def check_in_every_mode(dense, sparse, inputs, dynamic):
    compiled = torch.compile(sparse, fullgraph=True, dynamic=dynamic)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        torch.compiler.reset()
        for x in inputs:
            with mode():
                assert_same(sparse(x), dense(x))
                assert_same(compiled(x), dense(x))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_two_layers_on_non_contiguous_input(device, dynamic):
    dense, sparse = twins(device, nn.Linear(36, 100), nn.Linear(100, 20))
    inputs = [
        whole_numbers(3, 5, 36, device=device).transpose(0, 1),
        whole_numbers(2, 36, 3, 5, device=device).movedim(1, 3),
    ]
    check_in_every_mode(dense, sparse, inputs, dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_linear_contiguous_relu(device, dynamic):
    dense, sparse = twins(device, nn.Linear(128, 128), Contiguous(), nn.ReLU())
    inputs = [whole_numbers(*shape, device=device) for shape in [(1, 128), (64, 128), (128, 128), (64, 128, 128)]]
    check_in_every_mode(dense, sparse, inputs, dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("form", [{}, {"dtype": torch.float8_e4m3fn}], ids=["native", "float8"])
def test_inductor_calls_the_product_without_the_dispatcher(device, form):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(36, 100), nn.Linear(100, 20, bias=False)).to(device, torch.float16)
    compiled, x = (
        torch.compile(impl.sparsify(model, prune=True, **form), fullgraph=True),
        whole_numbers(5, 36, device=device),
    )
    with torch.no_grad():
        got, (code,) = run_and_get_code(compiled, x)
        assert_same(got, model(x))
    calls = [line for line in code.splitlines() if "impl" in line and "#" not in line and "import" not in line]
    assert [line.split("(")[0].strip() for line in calls] == ["impl_linear_into"] * 2


@pytest.mark.slow
@backends
def test_one_dynamic_graph_serves_every_batch(device, backend):
    dense, sparse = twins(device, nn.Linear(36, 100), backend=backend)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(sparse, fullgraph=True, dynamic=True, backend=counter)
    for batch in [(2, 3), (5, 7), (9, 130)]:
        x = whole_numbers(*batch, 36, device=device)
        assert_same(compiled(x), dense(x))
    assert counter.frame_count == 1


@backends
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_weight_as_an_argument(device, backend, dynamic):
    def uses(x, w, linear):
        return linear(x, w), x @ w.t(), w @ x.mT, torch.addmm(x[0], x[0] @ w.t(), w, beta=2), w.t().to_dense()

    compiled = torch.compile(uses, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for features in (12, 100):
        dense, x = impl.prune_2_4(whole_numbers(features, 36, device=device)), whole_numbers(2, 5, 36, device=device)
        sparse = impl.to_sparse_semi_structured(dense, backend=backend)
        got = compiled(x, sparse, lambda x, w: impl.linear(x, w, activation="relu"))
        assert_same(got, uses(x, dense, lambda x, w: F.linear(x, w).relu()))


def compiled_with_input_types(function, *arguments):
    """The result, and the types of the tensors that the graph takes."""
    types = set()

    def backend(graph, inputs):
        types.update(map(type, inputs))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True)(*arguments), types


def operands(device):
    """x, a dense weight, its sparse twin and a bias."""
    dense, sparse = twins(device, nn.Linear(36, 12))
    return whole_numbers(5, 36, device=device), dense[0].weight, sparse[0].weight, dense[0].bias


def test_a_linear_product_takes_only_the_packed_tensors(device):
    def products(x, w, transposed, bias, linear):
        return F.linear(x, w, bias=bias), torch.addmm(bias, x, transposed), linear(x, w, bias)

    x, dense, sparse, bias = operands(device)
    got, types = compiled_with_input_types(products, x, sparse, sparse.clone().t(), bias, impl.linear)
    assert_same(got, products(x, dense, dense.t(), bias, F.linear))
    assert impl.SemiStructuredTensor not in types


def test_a_product_sees_a_write_to_its_weight_in_the_same_graph(device):
    def around_a_write(x, w, new):
        before = F.linear(x, w)
        w.copy_(new)
        return before, F.linear(x, w)

    x, dense, sparse, _ = operands(device)
    got, _ = compiled_with_input_types(around_a_write, x, sparse, impl.to_sparse_semi_structured(-dense))
    assert_same(got, (F.linear(x, dense), F.linear(x, -dense)))


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(x),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_inside_a_compiled_function(device, transform):
    def transformed(x, w, bias):
        return transform(lambda x: F.linear(x, w, bias), x)

    x, dense, sparse, bias = operands(device)
    got, _ = compiled_with_input_types(transformed, x, sparse, bias)
    assert_same(got, transformed(x, dense, bias))


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [False, True])
def test_compiled_gradients(device, trainable):
    dense, sparse = twins(device, nn.Linear(36, 20))
    x = whole_numbers(3, 5, 36, device=device).transpose(0, 1).requires_grad_()

    def gradients(model, layer):
        leaves = [x, layer.bias.requires_grad_(), layer.weight.requires_grad_(trainable)][: 2 + trainable]
        y = model(x)
        return torch.autograd.grad(y, leaves, y.detach().sign())

    got = gradients(torch.compile(sparse, fullgraph=True), sparse[0])
    torch.testing.assert_close(got, gradients(dense, dense[0]), rtol=0, atol=0)


@backends
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export(device, backend, strict):
    dense, sparse = twins(device, nn.Linear(36, 100), nn.ReLU(), nn.Linear(100, 20), backend=backend)
    example, x = whole_numbers(5, 36, device=device), whole_numbers(70, 36, device=device)
    program = torch.export.export(sparse, (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    assert_same(program.module()(x), dense(x))
    lowered = program.run_decompositions()
    assert "impl.semi_structured_linear" in lowered.graph_module.code
    assert_same(lowered.module()(x), dense(x))


def test_exported_program_can_be_saved(device, tmp_path):
    dense, sparse = twins(device, nn.Linear(36, 100))
    x = whole_numbers(5, 36, device=device)
    torch.export.save(torch.export.export(sparse, (x,)), tmp_path / "model.pt2")
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(x), dense(x))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_compiled_into_cuda_graphs(rows):
    dense, sparse = twins("cuda", nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64))
    compiled = torch.compile(sparse, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warm-up, capture, replays
        x = whole_numbers(rows, 128, device="cuda")
        assert_same(compiled(x).clone(), dense(x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
