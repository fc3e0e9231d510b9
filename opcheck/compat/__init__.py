"""Every private name of torch and Hypothesis that opcheck relies on."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch._decomp import get_decompositions
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opcheck.support.garbage import no_garbage_collection

__all__ = ["CustomOpDef", "OpOverload", "OpOverloadPacket", "TorchDispatchMode", "tree_map_only"]

CHECKING_FUNCTIONS = ("_check_with", "_assert")  # behind torch._check and torch._assert
TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler")
INDUCTOR = "torch._inductor"
COMPILER_MODULE = f"{INDUCTOR}.compile_fx"  # it takes a second to import
CODE_GENERATOR = f"{INDUCTOR}.codegen.wrapper"  # most of that, which `wrap_triton` imports at its first launch


def op_name(op: Any) -> str:
    if isinstance(op, CustomOpDef):
        return op._qualname
    if isinstance(op, OpOverload):
        return op.name()
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, functools.partial):
        return op_name(op.func)
    return getattr(op, "__name__", type(op).__name__)  # also "apply": saved cases and known failures have that name


def overloads(op: Any) -> list[OpOverload]:
    """The dispatcher ops that `op` is another name for."""
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, CustomOpDef):
        return [op._opoverload]
    return [op] if isinstance(op, OpOverload) else []


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def decompositions(names: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    """Torch's own formulas for the aten ops of these names, by overload."""
    return get_decompositions([getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)])


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def python_kernel(op: Any) -> Callable[..., Any] | None:
    """The function that `torch.library.custom_op` made this op from."""
    definition = custom_op_definition(op)
    return definition._init_fn if definition else None


def custom_op_definition(op: Any) -> CustomOpDef | None:
    return OPDEFS.get(op_name(op))


def is_custom(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in TORCH_NAMESPACES


class CustomOpWatcher(TorchDispatchMode):
    """Hands each call of a custom op to `visit(op, args, kwargs)`, which makes the call and returns its result."""

    supports_higher_order_operators = True

    def __init__(self, visit: Callable[..., Any]) -> None:
        super().__init__()
        self.visit = visit

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Dynamo gives up for good on a function that it meets under a dispatch mode, so it must not meet any.
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):  # a subclass goes first, to show its ops
            return NotImplemented
        return self.visit(func, args, kwargs or {}) if is_custom(func) else func(*args, **(kwargs or {}))


def fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv()
    # Only torch's logs name the user's line, and to find it torch would import all of torch.export.
    shapes._get_user_frame = inspect.currentframe  # type: ignore[method-assign]
    # With fallback kernels, some namespaces would run the real op, which always agrees with itself.
    return FakeTensorMode(shape_env=shapes, allow_fallback_kernels=False, allow_non_fake_inputs=True)


def as_when_tracing(symbolic: bool) -> contextlib.AbstractContextManager[Any]:
    """Dynamo traces under the Python dispatcher, without which some of torch's ops refuse symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher() if symbolic else contextlib.nullcontext()


def to_fake(mode: FakeTensorMode, symbolic: bool, tensor: torch.Tensor) -> torch.Tensor:
    if symbolic or type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return mode.from_tensor(tensor.detach(), static_shapes=not symbolic)
    # The same tensor as from_tensor gives, in a twentieth of the time.
    buffer = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    meta = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    return mode.fake_tensor_converter.from_meta_and_device(mode, meta, tensor.device)


def hint(size: int | torch.SymInt) -> int | None:
    """What a symbolic size stands for, or None where only the data decides."""
    return size if isinstance(size, int) else size.node.hint


def lacks_fake(error: BaseException) -> bool:
    signs = ("no fake impl", "There was no fake", "UnsupportedOperatorException", "does not support running with fake")
    return any(sign in f"{type(error).__name__}: {error}" for sign in signs)


def depends_on_data(error: BaseException) -> bool:
    return type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")


def is_write_to_a_leaf(error: BaseException) -> bool:
    """Whether autograd has refused a write to an input that requires grad."""
    return "a leaf Variable" in str(error)


def lacks_backward(error: BaseException) -> bool:
    signs = (
        "no autograd formula",
        "not implemented",
        "autograd kernel was not registered",
        "must implement either the backward",
        "support automatic differentiation",
        "Can't call numpy() on Tensor that requires grad",
        "Can't export tensors that require gradient",
    )
    text = str(error)
    return isinstance(error, NotImplementedError) or any(sign in text for sign in signs)


def lacks_compiler(error: BaseException) -> bool:
    return any(sign in f"{type(error).__name__}: {error}" for sign in ("InvalidCxxCompiler", "TritonMissing"))


def is_refused_compilation(error: BaseException) -> bool:
    return "stance is 'fail_on_recompile'" in str(error)


def compiler_message(error: BaseException) -> str:
    """The cause in one of the compiler's errors, without its general advice."""
    text = re.sub(r"Dynamo failed to run FX node with fake tensors: call_\w+ (\S+?)\(.*\): got", r"\1:", str(error))
    lines = (line.strip().removeprefix("Explanation: ") for line in text.partition("from user code:")[0].splitlines())
    noise = ("Hint:", "Developer debug", "For more details", "Set TORCHDYNAMO", "RuntimeError when making fake")
    return "\n".join([line[:300] for line in lines if line and not line.startswith(noise)][:3])


def is_graph_break(error: BaseException) -> bool:
    from torch._dynamo.exc import Unsupported, UserError

    return isinstance(error, Unsupported | UserError) and "fake tensors" not in str(error)


def compile_fully(function: Callable[..., Any], graphs: list[Any], backend: str, dynamic: bool) -> Callable[..., Any]:
    """`function` compiled afresh as one graph; each graph that Dynamo captures is added to `graphs`."""
    without_graph_caches()
    torch.compiler.set_stance("default")
    torch.compiler.reset()

    def note_and_compile(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(function, backend=note_and_compile, fullgraph=True, dynamic=dynamic)


def without_graph_caches() -> None:
    for config, settings in compiler_settings():
        for name, value in settings.items():
            setattr(config, name, value)


def compiler_settings() -> list[tuple[Any, dict[str, Any]]]:
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor.config

    dynamo = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True, "suppress_errors": False}
    return [
        # These two caches ignore edits to a fake or a backward. The C++ cache goes by source text, and stays on.
        (torch._functorch.config, {"enable_autograd_cache": False}),
        (torch._inductor.config, {"fx_graph_cache": False, "compile_threads": 1}),
        (torch._dynamo.config, dynamo | {"specialize_int": True, "specialize_float": True}),
    ]


@contextlib.contextmanager
def compiler_settings_kept() -> Iterator[None]:
    """Undo what `compile_fully` sets, for ops that must run in the caller's process."""
    with contextlib.ExitStack() as stack:
        for config, settings in compiler_settings():
            stack.enter_context(config.patch({name: getattr(config, name) for name in settings}))
        stack.enter_context(torch.compiler.set_stance("default"))
        yield


@functools.cache
@no_garbage_collection()
def preload(compiler: bool) -> None:
    """Do torch's lazy imports once, before forking, so that no child repeats them."""
    importlib.import_module("torch._dynamo")
    with mock.patch.object(logging.Logger, "handle"):  # torch's trace records would end up in a test's output
        x = (mode := fake_mode()).from_tensor(torch.empty(4, 6, device="meta").t(), static_shapes=False)
        with mode, CustomOpWatcher(lambda op, args, kwargs: op(*args, **kwargs)):
            (x + 1).new_empty(x.shape[0] // 2, 3).t().contiguous()
    if compiler:
        importlib.import_module(COMPILER_MODULE)


@functools.cache
@no_garbage_collection()
def start_hypothesis() -> None:
    """Its first run collects garbage, only to see that its generator has an owner. It may warn that it saw none."""
    from hypothesis.internal.entropy import deterministic_PRNG

    with warnings.catch_warnings(action="ignore"), deterministic_PRNG():
        pass


@contextlib.contextmanager
def hypothesis_on_its_own() -> Iterator[None]:
    """Hypothesis mixes in constants from whichever modules are loaded, so one seed could give different runs.
    It would also take our draws for part of a `@given` test that has called us.
    """
    from hypothesis.control import _current_build_context
    from hypothesis.internal.conjecture.providers import HypothesisProvider

    start_hypothesis()
    no_constants = mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, create=True)
    with no_constants, _current_build_context.with_value(None):
        yield


def registered_ops() -> set[str]:
    """Every op that the dispatcher knows, named as `op_name` names an overload."""
    return set(torch._C._dispatch_get_all_op_names())


def dispatch_keys(name: str) -> set[str]:
    """The keys for which an op has a kernel, of those that decide what the checks see."""
    if name not in registered_ops():
        return set()
    keys = ("CPU", "CUDA", "Meta", "SparseCPU", "SparseCUDA", "Autograd", "AutogradCPU", "AutogradCUDA")
    composite = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return {key for key in keys + composite if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}


def module_of_fake(op: OpOverload) -> ModuleType | None:
    """The module that has called `torch.library.register_fake` for an op."""
    kernel = torch._library.simple_registry.singleton.find(op_name(op)).fake_impl.kernel
    return sys.modules.get(inspect.unwrap(kernel.func).__module__) if kernel else None


def custom_op_recipe(op: CustomOpDef) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments, which define the op again without any of its `registrations`."""
    return CustomOpDef, (op._namespace, op._name, op._schema, op._init_fn, op._tags)


def registrations(op: CustomOpDef) -> dict[tuple[str, Any], Any]:
    """The functions that were registered on an op, by what they are for."""
    found: dict[tuple[str, Any], Any] = {}
    for device, wrapper in op._backend_fns.items():
        found["kernel", device] = inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
    for kind, function in op._torch_dispatch_fns.items():
        found["torch_dispatch", kind] = function
    for name in ("_abstract_fn", "_backward_fn", "_setup_context_fn"):
        if getattr(op, name) is not None:
            found["attribute", name] = getattr(op, name)
    return found


def register_again(op: CustomOpDef, found: dict[tuple[str, Any], Any]) -> None:
    for (purpose, key), function in found.items():
        if purpose == "kernel":
            op.register_kernel(key)(function)
        elif purpose == "torch_dispatch":
            op.register_torch_dispatch(key, function)
        else:
            setattr(op, key, function)


def keep_stream_busy(milliseconds: int = 50) -> None:
    """Queue about that much waiting on the current CUDA stream."""
    torch.cuda._sleep(2_000_000 * milliseconds)  # in cycles, at about 2 GHz


def version_of(tensor: torch.Tensor) -> int:
    """The count of writes by which autograd knows that a saved tensor has changed."""
    return tensor._version


def scoped_library(namespace: str) -> contextlib.AbstractContextManager[torch.library.Library]:
    """The kernels that are registered through it last only as long as the block."""
    return torch.library._scoped_library(namespace, "IMPL")


def take_dispatch_modes() -> list[Any]:
    """Leave the dispatch modes that are on, and return them with the outermost first."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    for mode in reversed(modes):
        mode.__exit__(None, None, None)
    return modes


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """From a dispatch mode, run an op's kernel for a device without coming back to the mode for the op itself."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@contextlib.contextmanager
def around_dynamo_compiles(watcher: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Run each compilation by torch.compile inside `watcher()`."""
    from torch._dynamo import callback_handler, config

    with contextlib.ExitStack() as compiling:
        start, end = (lambda _: compiling.enter_context(watcher())), (lambda _: compiling.close())
        with (
            config.patch(recompile_limit=256),  # past its limit, Dynamo would run other code than the user's kernel
            mock.patch.object(callback_handler, "start_callbacks", [*callback_handler.start_callbacks, start]),
            mock.patch.object(callback_handler, "end_callbacks", [*callback_handler.end_callbacks, end]),
        ):
            yield


def overload_called(op: OpOverload | OpOverloadPacket, args: Any, kwargs: Any) -> OpOverload | None:
    """The overload that takes these arguments, if any does."""
    if isinstance(op, OpOverload):
        return op
    with contextlib.suppress(Exception):
        names = op.overloads()
        return getattr(op, names[0] if len(names) == 1 else torch._C._jit_resolve_packet(op_name(op), *args, **kwargs))
    return None


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Leave this function's own frames alone, as torch's are. Unlike `torch.compiler.disable`, it adds no wrapper."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def never_compiled(*functions: Any) -> None:
    """Dynamo leaves these alone, even where Python calls them from the middle of a compiled function."""
    if module := sys.modules.get("torch._dynamo.eval_frame"):
        for function in functions:
            module.skip_code(function.__code__)


@contextlib.contextmanager
def counting_gpus_as(count: int) -> Iterator[None]:
    """Torch would ask NVML, which is slow, or the driver, after which no fork could use CUDA."""
    with without_nvml(), contextlib.ExitStack() as patches:
        if hasattr(torch._C, "_cuda_getDeviceCount"):
            patches.enter_context(mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: count))
        yield


def without_nvml() -> contextlib.AbstractContextManager[Any]:
    """Torch then has the driver count the GPUs. Starting NVML holds up every process that uses them."""
    return mock.patch.object(torch.cuda, "_device_count_nvml", lambda: -1)
