"""What impl relies on in each of torch's private names. tox runs these on the oldest and the newest torch."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from torch import DispatchKey, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from impl import compat

PACKAGE = Path(compat.__file__).parent
NAMED_TUPLE_METHODS = {"_asdict", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def private_names(path):
    """Private attributes of anything but `self`, and imports of anything private."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self":
            yield ast.unparse(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from filter(is_private, ".".join(dotted).split("."))


def test_no_other_module_uses_a_private_name():
    assert {path.name for path in PACKAGE.rglob("*.py") if any(private_names(path))} == {"compat.py"}


def test_every_name_has_a_test_here():
    source = Path(__file__).read_text()
    names = {name for name in vars(compat) if not name.startswith("_")} | compat.LAZY_NAMES.keys()
    imported = {"importlib", "operator", "sys", "Any", "torch", "Tensor", "nn", "eval_frame", "forward_ad", "profiler"}
    assert [name for name in names - imported if f"compat.{name}" not in source] == []


@pytest.mark.parametrize(
    ("is_active", "context"),
    [
        (compat.count_dispatch_modes, lambda: FlopCounterMode(display=False)),
        (compat.has_function_mode, TorchFunctionMode),
        (compat.is_any_autocast_enabled, lambda: torch.autocast("cpu")),
        (compat.is_profiling, torch.autograd.profiler.profile),
        (compat.has_dual_level, forward_ad.dual_level),
    ],
)
def test_a_mode_shows_only_inside_its_context(is_active, context):
    with context():
        assert is_active()
    assert not is_active()


def test_a_transform_shows_only_inside_its_function():
    seen = []
    torch.vmap(lambda x: seen.append(compat.has_functorch_transform()) or x)(torch.ones(2))
    assert (seen, compat.has_functorch_transform()) == ([True], False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_shows_only_inside_its_function():
    assert compat.is_jit_tracing() is False
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        seen = []
        torch.jit.trace(lambda x: seen.append(compat.is_jit_tracing()) or 2 * x, torch.ones(2), check_trace=False)
        assert seen == [True]


def test_dynamo_shows_in_code_that_it_skips():
    def look():
        return compat.dynamo_frame_callback()

    skipped = torch.compiler.disable(look, recursive=False)
    assert torch.compile(lambda: skipped(), backend="eager")() is not None
    assert look() is None and compat.is_dynamo_loaded()


def test_a_wrapper_subclass():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            return "handled"

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    wrapper = compat.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), dtype=torch.int8, device="cpu")
    assert wrapper.stride() == "handled"
    with compat.DisableTorchFunctionSubclass():
        assert (wrapper.stride(), wrapper.dtype) == ((1, 2), torch.int8)


def test_the_dispatchers_keys():
    keys = torch.DispatchKeySet(DispatchKey.AutogradCPU) | torch.DispatchKeySet(DispatchKey.CPU)
    assert (keys & compat.keys_after_autograd).highestPriorityTypeId() == DispatchKey.CPU


def test_questions_about_tensors():
    x = torch.ones(2)
    assert compat.any_requires_grad(None, [x, nn.Parameter(x)]) and not compat.any_requires_grad(x, 1, [x])
    assert compat.is_view(x[:1]) and not compat.is_view(x)
    assert compat.tree_map_only(torch.Tensor, len, {"a": (x, "b")}) == {"a": (2, "b")}


def test_the_engine_calls_apply_of_the_node_class():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    compat.node_class(Double).apply = lambda ctx, gradient: 7 * gradient
    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(Double.apply(x), x)[0] == 7


def test_ops():
    x = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8)
    assert compat.INT_MM.default(x, x).tolist() == [[7, 10], [15, 22]]
    assert compat.TO_COPY.default(x, dtype=torch.int32).dtype == torch.int32
    assert torch.equal(compat.TO_DENSE.default(x.to_sparse()), x)
    assert (
        compat.RESHAPE_ALIAS.default(x, [4], [1]).tolist()
        == compat.UNSAFE_VIEW.default(x, [4]).tolist()
        == [1, 2, 3, 4]
    )
    sparse = torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True)
    assert (compat.coo_indices(sparse).tolist(), compat.coo_values(sparse).tolist()) == ([[1, 1]], [2, 3])
    options = {"per_sample_weights": torch.tensor([1.0, 10.0]), "include_last_offset": True}
    sums, *_ = compat.embedding_bag_forward(x.float(), torch.tensor([0, 1]), torch.tensor([0, 2]), **options)
    assert sums.tolist() == [[31, 42]]


def test_modules():
    module = nn.Linear(2, 2)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(compat.own_tensors(module)) == ["weight", "bias", "scratch"]
    assert compat.is_persistent(module, "bias") and not compat.is_persistent(module, "scratch")
    assert dict(torch.compile(module, backend="eager").named_children()) == {compat.COMPILED_WRAPPER_ATTRIBUTE: module}


def test_dynamos_table():
    handlers = compat.dynamo_function_handlers()
    assert torch.is_grad_enabled in handlers and handlers is compat.dynamo_function_handlers()
    assert list(inspect.signature(compat.VariableTracker.build).parameters)[:2] == ["tx", "value"]


@pytest.mark.slow
def test_inductors_parts():
    """test_semi_structured_compile.py shows that they work together."""

    def parameters(function):
        return set(inspect.signature(function).parameters)

    assert {"type_promotion_kind"} <= parameters(compat.register_lowering) and compat.is_inductor_loaded()
    assert {"add_to_fallback_set"} <= parameters(compat.fallback_handler)
    assert {"kwargs", "python_kernel_name"} <= parameters(compat.ExternKernelOut.__init__)
    assert compat.convert_shape_to_inductor([3]) == [3]
    assert list(compat.FixedLayout(torch.device("cpu"), torch.float32, [2, 3]).stride) == [3, 1]
    assert callable(compat.TensorBox.create) and hasattr(compat.inductor_state, "graph")
    assert compat.inductor_config.fx_wrapper is False


@pytest.mark.gpu
def test_cuda():
    assert compat.cuda_current_device() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.cuda_current_raw_stream(stream.device.index) == stream.cuda_stream
    new = compat.cuda_empty_strided((2, 3), (1, 2), torch.int8)
    assert (new.stride(), new.dtype, new.is_cuda) == ((1, 2), torch.int8, True)
    identity = torch.eye(128, device="cuda").half()
    assert torch.equal(compat.cusparselt_mm(compat.cusparselt_compress(identity), identity), identity)


def test_torch_still_declares_the_cuda_names():
    """A build for the CPU lacks them, but its stubs list them."""
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for name in ("cuda_current_device", "cuda_current_raw_stream"):
        assert f"def {compat.LAZY_NAMES[name][1]}(" in stubs
    assert callable(compat.cuda_empty_strided)
