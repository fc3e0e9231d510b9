"""Every private name of torch that impl uses. tests/impl/test_compat.py says what we rely on in each."""

import importlib
import operator
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad, profiler
from torch.utils._pytree import tree_map_only as tree_map_only

# What is at work on the call in progress.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
has_functorch_transform = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
dynamo_frame_callback = eval_frame.get_eval_frame_callback


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


# Subclasses, the dispatcher and autograd.
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
keys_after_autograd = torch._C._after_autograd_keyset
any_requires_grad = torch._C._any_requires_grad


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def node_class(function: type[torch.autograd.Function]) -> Any:
    """The class whose `apply` the engine calls for this function's backward."""
    return function._backward_cls


# Ops.
INT_MM, TO_COPY, TO_DENSE = torch.ops.aten._int_mm, torch.ops.aten._to_copy, torch.ops.aten._to_dense
RESHAPE_ALIAS, UNSAFE_VIEW = torch.ops.aten._reshape_alias, torch.ops.aten._unsafe_view
coo_indices, coo_values = Tensor._indices, Tensor._values  # also of a tensor that is not coalesced
embedding_bag_forward = torch._embedding_bag_forward_only
cusparselt_compress, cusparselt_mm = torch._cslt_compress, torch._cslt_sparse_mm


# Modules.
def own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Its parameters and buffers, but not its children's."""
    return module._parameters | module._buffers


def is_persistent(module: nn.Module, attribute: str) -> bool:
    return attribute not in module._non_persistent_buffers_set


COMPILED_WRAPPER_ATTRIBUTE = "_orig_mod"  # where the result of `torch.compile(module)` holds the module


# Compilers. Each takes seconds to load, so we join in only once the program has loaded it.
def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_inductor_loaded() -> bool:
    return "torch._inductor.lowering" in sys.modules


def dynamo_function_handlers() -> dict[Any, Any]:
    """Dynamo's table of the functions that it treats specially. A torch without one gives an empty table."""
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    return getattr(TorchInGraphFunctionVariable, "_get_handlers", dict)()


# These are looked up on first use: the compilers' for that reason, and CUDA's because other builds lack them.
LAZY_NAMES = {
    "VariableTracker": ("torch._dynamo.variables", "VariableTracker"),
    "inductor_config": ("torch._inductor", "config"),
    "inductor_state": ("torch._inductor.virtualized", "V"),
    "convert_shape_to_inductor": ("torch._inductor.utils", "convert_shape_to_inductor"),
    "fallback_handler": ("torch._inductor.lowering", "fallback_handler"),
    "register_lowering": ("torch._inductor.lowering", "register_lowering"),
    "ExternKernelOut": ("torch._inductor.ir", "ExternKernelOut"),
    "FixedLayout": ("torch._inductor.ir", "FixedLayout"),
    "TensorBox": ("torch._inductor.ir", "TensorBox"),
    "cuda_empty_strided": ("torch._C._dynamo", "guards._empty_strided_cuda"),
    "cuda_current_device": ("torch._C", "_cuda_getDevice"),
    "cuda_current_raw_stream": ("torch._C", "_cuda_getCurrentRawStream"),
}


def __getattr__(name: str) -> Any:
    if name not in LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = LAZY_NAMES[name]
    return operator.attrgetter(attribute)(importlib.import_module(module))
