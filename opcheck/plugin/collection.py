"""Finding specs in test modules, and saved cases in folders."""

from __future__ import annotations

import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from opcheck.errors import UsageError
from opcheck.plugin import options
from opcheck.workers import gpus

_SAVED_NAME = re.compile(r"\w+-\w+-[0-9a-f]{8}\.json")


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    """A run of the whole suite takes in the regression folders, even those that testpaths leaves out."""
    config = session.config
    regressions = options.project(config).regressions
    # In this order, since other projects may have pytest 7.0, which has no `args_source`.
    if not regressions or config.args_source == config.ArgsSource.ARGS:
        return
    here = config.invocation_params.dir
    for folder in regressions:
        if folder.is_relative_to(here) and not any(_reaches(here / start, folder) for start in config.args):
            config.args = [*config.args, str(folder)]


def _reaches(start: Path, folder: Path) -> bool:
    return folder.is_relative_to(start) and not any(part.startswith(".") for part in folder.relative_to(start).parts)


def pytest_sessionstart(session: pytest.Session) -> None:
    project = options.project(session.config)
    for folder in project.regressions:
        if not folder.is_dir():
            raise pytest.UsageError(f"opcheck: {project.path} names the regressions {folder}, which is no folder")


@pytest.hookimpl(wrapper=True, specname="pytest_collect_file")
def pytest_collect_solution(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    """A solution takes the place of any other collector, which would import it into this process."""
    collectors = yield
    option = parent.config.option
    if file_path.suffix not in (".py", ".json") or not (option.opcheck_audit or option.opcheck_problem):
        return collectors
    from opcheck.plugin.audits import SolutionFile
    from opcheck.suites.audit.pairing import is_a_solution

    return [SolutionFile.from_parent(parent, path=file_path)] if is_a_solution(file_path) else collectors


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".json":
        return None
    declared = any(map(file_path.is_relative_to, options.project(parent.config).regressions))
    likely = _SAVED_NAME.fullmatch(file_path.name) or parent.session.isinitpath(file_path)
    if not (declared or (likely and _reads_like_a_case(file_path))):
        return None
    from opcheck.plugin.regressions import CaseFile

    return CaseFile.from_parent(parent, path=file_path)


def _reads_like_a_case(path: Path) -> bool:
    data = path.read_bytes()
    return all(key in data for key in (b'"version"', b'"op"', b'"check"'))


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> list[pytest.Item] | None:
    # There can be no spec until a test module has imported the class. `isinstance` would wake lazy objects.
    spec_class = getattr(sys.modules.get("opcheck.model.spec"), "Spec", ())
    if not issubclass(type(obj), spec_class) or name.startswith("_"):
        return None
    if not isinstance(collector, pytest.Module):
        collector.warn(pytest.PytestCollectionWarning(f"opcheck: the spec {name} does not run inside a class"))
        return None
    from opcheck.plugin.specs import spec_items

    try:
        return list(spec_items(collector, name, obj))
    except UsageError as error:
        raise collector.CollectError(f"opcheck: {name}: {error}") from None


def pytest_collection_finish(session: pytest.Session) -> None:
    # The project gave no earlier sign of opcheck. It is not too late: ops run in processes that have yet to start.
    if hasattr(session.config, "workerinput") and "opcheck.model.spec" in sys.modules:
        gpus.spread()
