"""Gathers the statistics of each linear layer's inputs, one block of layers at a time.

The model's own `forward` runs for each block, so masks, positions and caches are whatever it makes them. It is stopped
after that block, and the blocks that are finished hand back a stored output instead of running.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from impl import compat
from impl.dispatch import without_autocast
from impl.semi_structured.tensor import SemiStructuredTensor

Batch = Tensor | Sequence[Any] | Mapping[str, Any]
Visit = Callable[[str, Tensor], object]  # takes a layer's name and its input, as (rows, features)

_ROUNDING = 1e-2  # how far two runs of a model may differ, in the norm


class _Block(NamedTuple):
    module: nn.Module
    layers: dict[str, nn.Module]
    chain: list[nn.Module]  # the members of its list up to itself, or none if it is in no list


class _Finished(BaseException):
    """Ends a forward pass. It is no `Exception`, so that the model cannot catch it by accident."""


def as_batches(calibration: Iterable[Batch]) -> list[Batch]:
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration takes a list of batches, such as [batch], got {type(calibration).__name__}")
    batches = list(calibration)
    if not batches:
        raise ValueError("calibration needs at least one batch")
    for batch in batches:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise TypeError(f"a calibration batch is a tensor, a tuple or a dict, got {type(batch).__name__}")
    return batches


def hessians(
    model: nn.Module, layers: dict[str, nn.Module], batches: list[Batch]
) -> Generator[tuple[str, Tensor], None, None]:
    """Yields the name of each layer that a batch reaches, and X^T X over its inputs X.

    The caller gives the layer its 2:4 weight before it asks for more, so later blocks see what pruned ones give them.
    """
    with _evaluating(model), Progress(console=Console(stderr=True)) as progress:
        replay = _Replay(model, layers, batches)
        for block in progress.track(replay.blocks, description="Pruning"):
            sums: dict[str, Tensor] = {}
            replay.visit_inputs(block, functools.partial(_add_gram_matrix, sums))
            for name in list(sums):
                yield name, sums.pop(name)


def _add_gram_matrix(sums: dict[str, Tensor], name: str, x: Tensor) -> None:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if name not in sums:
        sums[name] = x.new_zeros(x.shape[1], x.shape[1])
    with without_autocast(x.device):
        sums[name].addmm_(x.t(), x)


class _Replay:
    """Runs the batches up to one block after another."""

    def __init__(self, model: nn.Module, layers: dict[str, nn.Module], batches: list[Batch]) -> None:
        self.model, self.batches = model, batches
        self.stored: dict[nn.Module, dict[int, Any]] = {}  # what a module hands back, by the number of the batch
        self.previous: _Block | None = None

        blocks, called = _find_blocks(model, layers), []
        with contextlib.ExitStack() as hooks:
            for module in blocks:
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
            _call(model, batches[0])
        self.in_order = list(dict.fromkeys(called))
        self.blocks = [blocks[module] for module in dict.fromkeys((*called, *blocks))]

    def visit_inputs(self, block: _Block, visit: Visit) -> None:
        """Shows `visit` every input of the block's dense layers. Earlier blocks must be in their final form."""
        if self.stored and not self._can_skip(block):
            self.stored = {}
        outputs: dict[int, Any] = {}
        for number in range(len(self.batches)):
            with _recording(self.previous, functools.partial(outputs.__setitem__, number)):
                self._run(number, block, visit, self.stored)
        if self.previous:
            self.stored |= dict.fromkeys(self.previous.chain, outputs)
        self.previous = block

    def _can_skip(self, block: _Block) -> bool:
        """Whether only the last output of the finished blocks matters. A U-Net, for one, reads the others too."""
        true: list[Tensor] = []
        quick: list[Tensor] = []
        self._run(0, block, lambda _, x: true.append(x.to(torch.float32, copy=True)), {})
        try:
            self._run(0, block, lambda _, x: quick.append(x.to(torch.float32, copy=True)), self.stored)
        except Exception:  # the model has just run without the short cut, so that is the cause
            return False
        if not true or [x.shape for x in true] != [x.shape for x in quick]:
            return False
        return all((a - b).norm() <= _ROUNDING * a.norm() for a, b in zip(true, quick))

    def _run(self, number: int, block: _Block, visit: Visit, stored: dict[nn.Module, dict[int, Any]]) -> None:
        later = self.in_order[self.in_order.index(block.module) + 1 :] if block.module in self.in_order else []
        with contextlib.ExitStack() as changes, contextlib.suppress(_Finished):
            for module, outputs in stored.items():
                if number in outputs:
                    changes.enter_context(_handing_back(module, outputs[number]))
            for name, layer in block.layers.items():
                if not isinstance(layer.weight, SemiStructuredTensor):  # as one that is tied to an earlier layer is
                    hook = functools.partial(_show_input, visit, name)
                    changes.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            for module in later:
                changes.enter_context(module.register_forward_pre_hook(_finish))
            _call(self.model, self.batches[number])


def _find_blocks(model: nn.Module, layers: dict[str, nn.Module]) -> dict[nn.Module, _Block]:
    blocks: dict[nn.Module, _Block] = {}
    for name, layer in layers.items():
        module, chain = _enclosing_block(model, name)
        blocks.setdefault(module, _Block(module, {}, chain)).layers[name] = layer
    return blocks


def _enclosing_block(model: nn.Module, name: str) -> tuple[nn.Module, list[nn.Module]]:
    """The outermost module around the layer that is one of several of its class in a list, or else the layer."""
    module = model
    for attribute in filter(None, name.split(".")):
        members = list(module) if isinstance(module, nn.ModuleList | nn.Sequential) else []
        module = module.get_submodule(attribute)
        if sum(type(member) is type(module) for member in members) > 1:
            return module, members[: members.index(module) + 1]
    return module, []


def _call(model: nn.Module, batch: Batch) -> None:
    eagerly = torch.compiler.set_stance("force_eager") if compat.is_dynamo_loaded() else contextlib.nullcontext()
    with torch.no_grad(), eagerly:
        batch = _copied(batch)
        if isinstance(batch, Mapping):
            model(**batch)
        else:
            model(*([batch] if isinstance(batch, Tensor) else batch))


def _copied(tensors: Any) -> Any:
    """For values that are used more than once, by a model that may change them in place."""
    return compat.tree_map_only(Tensor, Tensor.clone, tensors)


def _show_input(visit: Visit, name: str, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    x = (*args, *kwargs.values())[0]
    for part in x.unbind() if x.is_nested else [x]:
        if part.numel():
            visit(name, part.reshape(-1, part.shape[-1]))


def _finish(*_: object) -> None:
    raise _Finished


def _recording(block: _Block | None, record: Callable[[Any], None]) -> contextlib.AbstractContextManager:
    """Passes on the block's output, from before any hook of the user's, since those run again on a stored one."""
    if block is None or not block.chain:
        return contextlib.nullcontext()
    return block.module.register_forward_hook(lambda _, args, output: record(_copied(output)), prepend=True)


@contextlib.contextmanager
def _handing_back(module: nn.Module, output: Any) -> Iterator[None]:
    own_forward = vars(module).get("forward")  # libraries such as accelerate set one
    try:
        vars(module)["forward"] = lambda *args, **kwargs: _copied(output)
        yield
    finally:
        vars(module).pop("forward", None)
        if own_forward:
            vars(module)["forward"] = own_forward


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """With no dropout, and no change to running statistics."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
