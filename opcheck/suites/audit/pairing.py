"""Finding the solutions that the user names, and the problem of each."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcheck.errors import UsageError, require_known
from opcheck.suites.audit.documents import require_a_definition, require_a_task, solution_in
from opcheck.suites.audit.files import fingerprint, read_json
from opcheck.suites.audit.formats import format_of
from opcheck.suites.audit.formats.definitions import workload_files
from opcheck.suites.audit.formats.kernelbench import PRECISIONS, KernelBench
from opcheck.support.text import shown_path

_SAMPLE = re.compile(r"problem_\d+_sample_\d+")
_LEVEL = re.compile(r"level_?(\d+)")
_NUMBER = re.compile(r"problem_?(\d+)|^(\d+)_")


@dataclass(frozen=True)
class Entry:
    """One row of an audit."""

    name: str
    solution: Path
    problem: Path | None
    obstacle: str = ""  # why there is no problem
    precision: str = ""

    @property
    def benchmark(self) -> str:
        if self.problem:
            return format_of(str(self.problem)).benchmark
        return KernelBench.benchmark if self.solution.suffix == ".py" else ""


def entries(targets: Sequence[Path], problems: Path | None, precision: str = "") -> list[Entry]:
    """`problems` is a file or a folder. Without it, a solution's problem is in its own file or in a folder above."""
    require_known("precision", [precision] if precision else [], PRECISIONS)
    candidates = python_files(problems) if problems else []
    solutions = list(dict.fromkeys(path for target in targets for path in _solutions_in(target)))
    found = [replace(paired(path, problems, candidates), precision=precision) for path in solutions]
    if precision and any(each.problem and each.benchmark != KernelBench.benchmark for each in found):
        raise UsageError("a precision is only for KernelBench; the other formats state their dtypes")
    return [replace(each, name=_told_apart(each, found)) for each in found]


def _told_apart(entry: Entry, every: Sequence[Entry]) -> str:
    namesakes = [each.solution for each in every if each.name == entry.name]
    if len(namesakes) == 1:
        return entry.name
    path = entry.solution.with_suffix("")
    return shown_path(path) if path.is_relative_to(Path.cwd()) else str(path.relative_to(os.path.commonpath(namesakes)))


def version_of_the_problem(problem: Path) -> str:
    """It changes when any of its files does."""
    files = [problem, *(workload_files(problem) if problem.suffix == ".json" else ())]
    if problem.suffix in (".yml", ".yaml"):
        files += sorted([*problem.parent.glob("*.py"), *problem.parent.parent.glob("utils.py")])
    return "".join(fingerprint(str(file)) for file in files)


def python_files(target: Path, pattern: str = "*.py") -> list[Path]:
    """A link keeps its own name, which is what says its problem."""
    if not (target.exists() or target.is_symlink()):
        raise UsageError(f"there is no file or folder {target}")
    if not target.is_dir():
        return [target.absolute()]
    visible = (
        path for path in target.rglob(pattern) if not any(part[0] == "." for part in path.relative_to(target).parts)
    )
    return sorted((path.absolute() for path in visible), key=_with_numbers_in_order)


def _with_numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), str(path))


def _solutions_in(target: Path) -> list[Path]:
    files = dict.fromkeys([*python_files(target), *python_files(target, "*.json")])
    found = [path for path in files if not target.is_dir() or is_a_solution(path)]
    if not found:
        what = "a .py file that defines ModelNew or custom_kernel, or a .json file with sources"
        raise UsageError(f"{target} holds no solution: a solution is {what}")
    return found


def is_a_solution(path: Path) -> bool:
    """A file that is named as one gets its row even if it is empty. Problems, helpers and tests beside it get none."""
    if path.suffix == ".json":
        is_placed = path.name.startswith("solution") or any(
            each.name == "solutions" and (each.parent / "definitions").is_dir() for each in path.parents
        )
        return is_placed or (path.is_file() and b"entry_point" in path.read_bytes().replace(b"\0", b""))
    if path.name == "conftest.py" or path.name.startswith("test_") or path.suffix != ".py":
        return False
    if _is_a_submission(path):
        return path.name not in ("eval.py", "template.py", "reference.py", "utils.py", "task.py")
    if not path.is_file() or _SAMPLE.search(path.name) or b"ModelNew" in path.read_bytes():
        return True
    return bool(re.fullmatch(r"problem_\d+", path.stem)) and not _is_a_problem(path)


def _is_a_submission(path: Path) -> bool:
    return path.is_file() and b"custom_kernel" in (text := path.read_bytes()) and b"ModelNew" not in text


def paired(solution: Path, problems: Path | None, candidates: Sequence[Path]) -> Entry:
    """`candidates` are the Python files of `problems`."""
    name = solution.stem
    try:
        if solution.suffix == ".json":
            document = solution_in(solution)
            name = document.name
            definition = _definition_of(solution, document.definition, problems)
            require_a_definition(definition)
            return Entry(name, solution, definition)
        if solution.suffix != ".py":
            raise UsageError(f"{shown_path(solution)} is in no known format: a solution is a .py or a .json file")
        if task := _task_of(solution, problems):
            require_a_task(task)
            return Entry(name, solution, task)
    except UsageError as error:
        return Entry(name, solution, None, str(error))
    return _with_a_kernelbench_problem(name, solution, problems, candidates)


def _task_of(solution: Path, problems: Path | None) -> Path | None:
    if problems and problems.suffix in (".yml", ".yaml"):
        return problems.absolute()
    folders = [problems.absolute()] if problems else solution.parents if _is_a_submission(solution) else ()
    if task := next((each / "task.yml" for each in folders if (each / "task.yml").is_file()), None):
        return task
    if _is_a_submission(solution) and not (problems and problems.is_file()):
        raise UsageError("it has a custom_kernel and no task; name the folder that holds its task.yml with --problem")
    return None


def _definition_of(solution: Path, name: str, problems: Path | None) -> Path:
    """The one beside the solution, or that of its name in the nearest `definitions` folder."""
    if problems and problems.is_file():
        return problems.absolute()
    if (beside := (problems or solution.parent).absolute() / "definition.json").is_file():
        return beside
    nearest = [each / "definitions" for each in solution.parents if (each / "definitions").is_dir()][:1]
    files = [file for folder in ([problems] if problems else nearest) for file in python_files(folder, "*.json")]
    files = [file for file in files if not is_a_solution(file)]
    by_name = (file for file in files if name in (file.stem, file.parent.name * (file.stem == "definition")))
    if found := next(itertools.chain(by_name, (file for file in files if _name_in(file) == name)), None):
        return found
    raise UsageError(f"there is no definition named {name} for {shown_path(solution)}; name its folder with --problem")


def _name_in(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return read_json(path).get("name")
    return None


def _with_a_kernelbench_problem(name: str, solution: Path, problems: Path | None, candidates: Sequence[Path]) -> Entry:
    def without_a_problem(why: str) -> Entry:
        return Entry(name, solution, None, why)

    if not solution.is_file():
        return without_a_problem(f"{shown_path(solution)} is a link to nothing")
    if problems is None:
        if _is_a_problem(solution):
            return Entry(name, solution, solution)
        return without_a_problem("its file holds no problem; name the problem's file or folder with --problem")
    if not problems.is_dir():
        return Entry(name, solution, candidates[0])
    matches = [
        path
        for path in candidates
        if path != solution and _may_belong_together(solution, path) and path.is_file() and _is_a_problem(path)
    ]
    # Other solutions may lie in that folder, and repeat their problem.
    matches = [path for path in matches if not is_a_solution(path)] or matches
    matches = [path for path in matches if path.name == solution.name] or matches
    if len(matches) > 1:
        return without_a_problem(f"its problem could be {' or '.join(map(shown_path, matches))}")
    if not matches:
        return without_a_problem(f"{problems} has no {_wanted(solution)}")
    return Entry(name, solution, matches[0])


def _may_belong_together(solution: Path, problem: Path) -> bool:
    may_share_a_level = None in (_level(solution), _level(problem)) or _level(solution) == _level(problem)
    return may_share_a_level and (problem.name == solution.name or _number(problem) == _number(solution) is not None)


def _is_a_problem(path: Path) -> bool:
    return b"get_inputs" in path.read_bytes()


def _wanted(solution: Path) -> str:
    if _number(solution) is None:
        return f"problem named {solution.name}, and that name holds no problem's number"
    return f"problem {_number(solution)}" + (f" of level {_level(solution)}" if _level(solution) is not None else "")


def _number(path: Path) -> int | None:
    found = _NUMBER.search(path.name)
    return int(found[1] or found[2]) if found else None


def _level(path: Path) -> int | None:
    found = _LEVEL.search(path.name) or _LEVEL.search(path.parent.name)
    return int(found[1]) if found else None
