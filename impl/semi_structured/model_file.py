"""The file of `save_model`: safetensors, with a manifest in its metadata. docs/sparse/models.md states the format."""

import contextlib
import errno
import functools
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from impl.semi_structured import storage
from impl.semi_structured.backends import find_backend
from impl.semi_structured.tensor import SemiStructuredTensor

VERSION = 1
_VERSION_KEY, _MANIFEST_KEY, _CHECKSUM_KEY = "impl.version", "impl.manifest", "impl.manifest_crc32"


class Entry(NamedTuple):
    """What the manifest says of one parameter or buffer."""

    names: list[str]  # several if it is tied; the first names its tensors in the file
    shape: list[int]
    dtype: str
    persistent: bool  # whether a `state_dict` holds it
    backend: str | None  # None if it is dense
    transposed: bool
    crc32: dict[str, int]  # of each of its tensors in the file

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


class Named(NamedTuple):
    names: list[str]
    tensor: Tensor
    persistent: bool


def write(path: Path, contents: list[Named]) -> None:
    tensors: dict[str, Tensor] = {}
    manifest = []
    for names, tensor, persistent in contents:
        parts = {key: _own_copy(part) for key, part in _parts(names[0], tensor).items()}
        tensors |= parts
        backend, transposed = None, False
        if isinstance(tensor, SemiStructuredTensor):
            backend, transposed = tensor.backend, tensor.transposed
        checksums = {key: _checksum(part) for key, part in parts.items()}
        dtype = str(tensor.dtype).removeprefix("torch.")
        manifest.append(Entry(names, list(tensor.shape), dtype, persistent, backend, transposed, checksums)._asdict())
    text = json.dumps(manifest)
    metadata = {_VERSION_KEY: str(VERSION), _MANIFEST_KEY: text, _CHECKSUM_KEY: str(zlib.crc32(text.encode()))}
    with _replacing(path) as draft:
        safetensors.torch.save_file(tensors, draft, metadata)


@functools.cache
def can_store(dtype: torch.dtype) -> bool:
    """Asks the installed safetensors, since each release adds some."""
    try:
        sample = torch.zeros(16, dtype=torch.uint8, device="cpu").view(dtype)
        return safetensors.torch.load(safetensors.torch.save({"sample": sample}))["sample"].dtype == dtype
    except (KeyError, safetensors.SafetensorError):
        return False


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the file's place by a rename. So a failure leaves an earlier file whole."""
    target = Path(os.path.realpath(path))  # a rename would replace a link itself
    if not target.parent.is_dir() or (os.path.lexists(target) and not target.is_file()):
        raise ValueError(f"save_model needs the path of a file in a folder that exists, got {path}")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with tempfile.TemporaryDirectory(dir=target.parent) as private:
        draft = Path(private) / target.name
        draft.touch()
        wanted = (target if target.exists() else draft).stat()  # safetensors would let only the owner read the file
        yield draft
        for owner, group in (-1, wanted.st_gid), (wanted.st_uid, -1):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(draft, owner, group)
        draft.chmod(wanted.st_mode)
        draft.replace(target)


class Reader:
    """An open file whose manifest is whole. A ValueError says what is wrong with any other."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file: Any = safetensors.safe_open(path, framework="pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from None
        metadata = self._file.metadata() or {}
        if _VERSION_KEY not in metadata:
            raise ValueError(f"{path} was not written by impl.save_model: its metadata has no {_VERSION_KEY!r}")
        if metadata[_VERSION_KEY] != str(VERSION):
            raise ValueError(
                f"{path} has format version {metadata[_VERSION_KEY]}, "
                f"and this release reads up to version {VERSION}: upgrade opcheck"
            )
        text = metadata.get(_MANIFEST_KEY, "")
        if metadata.get(_CHECKSUM_KEY) != str(zlib.crc32(text.encode())):
            raise ValueError(f"{path} is damaged: its manifest fails its checksum")
        self.entries = [Entry(**fields) for fields in json.loads(text)]

    def verify(self) -> None:
        """Reads every tensor once, and keeps none."""
        expected = {key: checksum for entry in self.entries for key, checksum in entry.crc32.items()}
        present = set(self._file.keys())
        if unlisted := sorted(present - expected.keys()):
            raise ValueError(f"{self.path} is damaged: its manifest does not list the tensor {unlisted[0]!r}")
        for key, checksum in expected.items():
            if key not in present:
                raise ValueError(f"{self.path} is damaged: the tensor {key!r} is missing")
            if _checksum(self._file.get_tensor(key)) != checksum:
                raise ValueError(f"{self.path} is damaged: the tensor {key!r} fails its checksum")

    def dense(self, entry: Entry) -> Tensor:
        """It may share the file's memory."""
        return self._file.get_tensor(entry.names[0])

    def sparse(self, entry: Entry, device: torch.device) -> Tensor:
        assert entry.backend is not None
        parts = {key.rpartition(".")[2]: self._file.get_tensor(key).to(device, copy=True) for key in entry.crc32}
        try:
            return storage.assemble(parts, entry.backend, entry.torch_dtype, entry.transposed)
        except ValueError as error:
            raise ValueError(f"cannot load {entry.names[0]!r} from {self.path}: {error}") from None


def _parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if not isinstance(tensor, SemiStructuredTensor):
        return {name: tensor}
    packed, (rows, columns), backend = tensor.operands()
    stored = find_backend(backend).to_stored(packed, (rows, columns), tensor.dtype)
    return {f"{name}.{part}": value for part, value in stored.items()}


def _own_copy(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that have strides or share memory."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _checksum(tensor: Tensor) -> int:
    description = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    checksum = zlib.crc32(description.encode())
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum) if tensor.numel() else checksum
