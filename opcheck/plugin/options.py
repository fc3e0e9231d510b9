"""The plugin's options and marker, laid over `[tool.opcheck]`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.errors import UsageError
from opcheck.model.scope import Scope
from opcheck.project import pyproject
from opcheck.project.config import Config, batch_axes
from opcheck.project.efforts import EFFORTS
from opcheck.report.formats import FORMATS

if TYPE_CHECKING:
    from _pytest.nodes import Node

MARKER = "opcheck(**options): options of [tool.opcheck] for these specs and tests, such as devices=['cuda']"
_RUN_OPTIONS = "seed effort max-examples max-elements compile strict scope devices jobs time-budget deterministic"
_LOADED = pytest.StashKey[tuple[Config, dict[str, Any]]]()


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("opcheck", "opcheck: finding the input that breaks a PyTorch operator")

    def option(name: str, help: str, **how: Any) -> None:
        group.addoption(f"--opcheck-{name}", help=help, **{"default": None} | how)

    option("seed", "The same seed gives the same cases. Default: 0.", type=int, metavar="N")
    option("effort", f"How hard to search: {', '.join(EFFORTS)}.", metavar="EFFORT")
    option("max-examples", "Calls to draw for each op, in place of an effort.", type=int, metavar="N")
    option(
        "max-elements", "The most elements of one tensor. Default: what the device has room for.", type=int, metavar="N"
    )
    option("compile", "Also run ops through Inductor.", action="store_true")
    option("no-compile", "Do not, whatever the project says.", action="store_false", dest="opcheck_compile")
    option(
        "device",
        "Where specs and saved cases run. May be repeated. Default: cpu, and cuda if there is one.",
        action="append",
        dest="opcheck_devices",
        metavar="DEVICE",
    )
    option("strict", "Report limits and assumptions as findings.", action="store_true")
    option("deterministic", "Each call must give the same bits every time.", action="store_true")
    option(
        "batch-invariant",
        "Each row of this axis must get the same bits in any batch. May be repeated.",
        action="append",
        metavar="ARGUMENT=AXIS",
    )
    option("jobs", "Cases of one op to run side by side. Default: the free cores.", type=int, metavar="N")
    option("time-budget", "End each op's search after this long. Default: no limit.", type=float, metavar="SECONDS")
    option("require-gpu", "Fail if torch sees no GPU.", action="store_true")
    option(
        "record",
        "Check the calls that tests make into this package, module or torch.ops namespace. May be repeated.",
        action="append",
        metavar="NAME",
    )
    option("audit", "Collect generated kernels as `opcheck audit` does, and execute them.", action="store_true")
    option(
        "problem", "The problems of those solutions. It implies --opcheck-audit.", type=Path, metavar="FILE_OR_FOLDER"
    )
    option("precision", "Cast a KernelBench problem to this.", choices=["fp32", "fp16", "bf16"])
    option("scope", "How far to search. Default: extreme.", choices=[*map(str, Scope)])
    option("write-known", "Add the findings to pyproject.toml as known failures.", action="store_true")
    for kind, description in FORMATS.items():
        option(kind, f"Write opcheck's report as {description}.", type=Path, metavar="FILE")


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"opcheck: {error}") from None


def uses_opcheck(config: pytest.Config) -> bool:
    """Whether there is any sign of it before collection. If not, the project's workers are left as they are."""
    given = vars(config.known_args_namespace)
    return (
        any(name.startswith("opcheck_") and value is not None for name, value in given.items())
        or "opcheck.model.spec" in sys.modules
        or any(pyproject.mentions_opcheck(config.rootpath / name) for name in ("pyproject.toml", "conftest.py"))
    )


def project(config: pytest.Config) -> Config:
    from_file, given = _loaded(config)
    return from_file.but(**given)


def for_node(node: Node) -> Config:
    """The file, then the markers from the outermost in, then the command line."""
    layered, given = _loaded(node.config)
    for marker in reversed(list(node.iter_markers("opcheck"))):
        try:
            if marker.args:
                raise UsageError(f"it takes only keywords, not {marker.args[0]!r}")
            marked = _validated(marker.kwargs)
        except UsageError as error:
            raise UsageError(f"the opcheck marker: {error}") from None
        layered = layered.but(**marked)
        if "devices" in marked and "devices" in given:  # the marker says where the op can run at all
            kinds = {device.partition(":")[0] for device in marked["devices"]}
            given = given | {"devices": tuple(d for d in given["devices"] if d.partition(":")[0] in kinds)}
    return layered.but(**given)


def _validated(given: Mapping[str, Any]) -> dict[str, Any]:
    if not given:
        return {}  # without importing pydantic, which a project that does not use opcheck should not wait for
    from opcheck.project import schema

    return schema.read(schema.Options, given)


def _loaded(config: pytest.Config) -> tuple[Config, dict[str, Any]]:
    if _LOADED not in config.stash:
        given = {name: getattr(config.option, f"opcheck_{name.replace('-', '_')}") for name in _RUN_OPTIONS.split()}
        with as_usage_error():
            given["batch_invariant"] = batch_axes(config.option.opcheck_batch_invariant)
            typed = _validated({name: value for name, value in given.items() if value is not None})
            config.stash[_LOADED] = Config.load(config.rootpath), typed
    return config.stash[_LOADED]
