"""Saving a sparsified model with its weights packed, and loading it with no dense copy of them."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from impl import compat
from impl.semi_structured import model_file
from impl.semi_structured.model_file import Entry
from impl.semi_structured.modules import is_trainable_when_dense, replace_parameter
from impl.semi_structured.tensor import SemiStructuredTensor

_MOST_PROBLEMS_NAMED = 8


class _Slot(NamedTuple):
    """A place in a model that holds a parameter or a buffer."""

    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_persistent(self) -> bool:
        return compat.is_persistent(self.module, self.attribute)


def save_model(model: nn.Module, path: str | os.PathLike) -> None:
    """Writes the parameters and buffers of `model` to one safetensors file. 2:4 weights stay packed."""
    slots = _slots(model)
    names_by_tensor = defaultdict(list)
    for name, slot in slots.items():
        _check_storable(name, slot.tensor)
        names_by_tensor[_identity(slot.tensor), slot.is_persistent].append(name)
    for name, value in model.state_dict(keep_vars=True).items():
        if (_identity(value), True) not in names_by_tensor:
            raise ValueError(f"cannot save {name!r}, which is neither a parameter nor a buffer: use torch.save")
    contents = [
        model_file.Named(names, slots[names[0]].tensor, is_persistent)
        for (_, is_persistent), names in names_by_tensor.items()
    ]
    model_file.write(Path(path), contents)


def load_model(model: nn.Module, path: str | os.PathLike, *, device: torch.device | str = "cpu") -> nn.Module:
    """Loads a file of `save_model` into a dense, sparsified or meta-device `model`, in place, and returns `model`.

    Each weight ends up sparse or dense as it was saved. A tensor stays on its device; one on the meta device goes to
    `device`, with the file's dtype. A damaged or mismatched file raises ValueError, and changes nothing.

    Examples:
        >>> impl.save_model(impl.sparsify(torch.nn.Linear(64, 32), prune=True), "sparse.safetensors")
        >>> model = impl.load_model(torch.nn.Linear(64, 32, device="meta"), "sparse.safetensors")
    """
    if Path(path).is_dir():
        raise ValueError(f"load_model needs the path of a file, and {path} is a folder")
    file, device = model_file.Reader(Path(path)), torch.device(device)
    # As with a `state_dict`, the model keeps the buffers that it computes itself. On the meta device it could not.
    slots = {name: slot for name, slot in _slots(model).items() if slot.is_persistent or slot.tensor.is_meta}
    if problems := _mismatches(file.entries, slots):
        more = f"; and {len(problems) - _MOST_PROBLEMS_NAMED} more" if len(problems) > _MOST_PROBLEMS_NAMED else ""
        raise ValueError(f"{path} does not fit this model: {'; '.join(problems[:_MOST_PROBLEMS_NAMED])}{more}")
    file.verify()

    # All that can fail, by running out of memory too, comes before the first change to the model.
    replacements: list[tuple[_Slot, Tensor]] = []
    overwrites: list[tuple[Tensor, Entry]] = []
    for entry in file.entries:
        made: dict[tuple[torch.device, bool], Tensor] = {}  # so that tied weights stay tied
        for slot in (slots[name] for name in entry.names if name in slots):
            old = slot.tensor
            if not entry.backend and _can_be_overwritten(old):
                overwrites.append((old, entry))
                continue
            kind = device if old.is_meta else old.device, isinstance(old, nn.Parameter)
            if kind not in made:
                made[kind] = _read_for(slot, file, entry, kind[0])
            replacements.append((slot, made[kind]))
    for old, entry in overwrites:
        old.detach().copy_(file.dense(entry))
    for slot, new in replacements:
        if isinstance(new, nn.Parameter):
            replace_parameter(slot.module, slot.attribute, new)
        else:
            setattr(slot.module, slot.attribute, new)
    return model


def _slots(model: nn.Module) -> dict[str, _Slot]:
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        path = [part for part in prefix.split(".") if part not in ("", compat.COMPILED_WRAPPER_ATTRIBUTE)]
        for attribute, tensor in compat.own_tensors(module).items():
            if tensor is not None:
                slots[".".join((*path, attribute))] = _Slot(module, attribute)
    return slots


def _can_be_overwritten(tensor: Tensor) -> bool:
    if tensor.is_meta or isinstance(tensor, SemiStructuredTensor) or tensor.is_inference():
        return False
    return not any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))  # it is expanded


def _identity(tensor: Tensor) -> object:
    """It is the same for weights that are tied, also where only their `.data` is."""
    is_in_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    if is_in_memory and tensor.numel():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def _check_storable(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"cannot save {name!r}: it is on the meta device, and has no values")
    if isinstance(tensor, SemiStructuredTensor):
        if tensor.dim() != 2:
            raise ValueError(f"cannot save {name!r}: it is a batch of 2:4 matrices, so use torch.save")
    elif type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(f"cannot save {name!r}: safetensors holds only plain dense tensors, so use torch.save")
    elif not model_file.can_store(tensor.dtype):
        raise ValueError(f"cannot save {name!r}: safetensors has no dtype {tensor.dtype}, so use torch.save")


def _mismatches(entries: list[Entry], slots: dict[str, _Slot]) -> list[str]:
    saved = {name: entry for entry in entries for name in entry.names}
    problems = [f"{name!r} is missing from the file" for name in slots if name not in saved]
    first_dense_name: dict[object, str] = {}  # of each tensor of the model
    for name, entry in saved.items():
        if name not in slots:
            if entry.persistent:
                problems.append(f"{name!r} is not in the model")
            continue
        tensor = slots[name].tensor
        if list(tensor.shape) != entry.shape:
            problems.append(f"{name!r} has shape {tuple(entry.shape)} in the file, {tuple(tensor.shape)} in the model")
        elif tensor.dtype != entry.torch_dtype and not tensor.is_meta:
            problems.append(f"{name!r} is {entry.torch_dtype} in the file, {tensor.dtype} in the model")
        elif not entry.backend and (twin := first_dense_name.setdefault(_identity(tensor), name)) not in entry.names:
            problems.append(f"{name!r} is tied to {twin!r} in the model, and not in the file")
    return problems


def _read_for(slot: _Slot, file: model_file.Reader, entry: Entry, device: torch.device) -> Tensor:
    tensor = file.sparse(entry, device) if entry.backend else file.dense(entry).to(device, copy=True)
    if not isinstance(slot.tensor, nn.Parameter):
        return tensor
    can_train = not entry.backend and (tensor.is_floating_point() or tensor.is_complex())
    return nn.Parameter(tensor, can_train and is_trainable_when_dense(slot.module, slot.attribute))
