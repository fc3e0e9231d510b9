"""Finding the solutions that the user names, and the problem of each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opcheck.errors import UsageError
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


def entries(targets: Sequence[Path], problems: Path | None) -> list[Entry]:
    """`problems` is a file or a folder. Without it, each solution's file holds its problem too."""
    candidates = python_files(problems) if problems else []
    solutions = list(dict.fromkeys(path for target in targets for path in _solutions_in(target)))
    stems = Counter(path.stem for path in solutions)
    names = (path.stem if stems[path.stem] == 1 else shown_path(path.with_suffix("")) for path in solutions)
    return [paired(name, path, problems, candidates) for name, path in zip(names, solutions)]


def python_files(target: Path) -> list[Path]:
    """A link keeps its own name, which is what says its problem."""
    if not (target.exists() or target.is_symlink()):
        raise UsageError(f"there is no file or folder {target}")
    if not target.is_dir():
        return [target.absolute()]
    visible = (
        path for path in target.rglob("*.py") if not any(part[0] == "." for part in path.relative_to(target).parts)
    )
    return sorted((path.absolute() for path in visible), key=_with_numbers_in_order)


def _with_numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), str(path))


def _solutions_in(target: Path) -> list[Path]:
    found = [path for path in python_files(target) if not target.is_dir() or is_a_solution(path)]
    if not found:
        raise UsageError(f"{target} holds no solution: a solution is a .py file that defines ModelNew")
    return found


def is_a_solution(path: Path) -> bool:
    """A file that is named as one gets its row even if it is empty. Problems, helpers and tests beside it get none."""
    if path.name == "conftest.py" or path.name.startswith("test_"):
        return False
    if not path.is_file() or _SAMPLE.search(path.name) or b"ModelNew" in path.read_bytes():
        return True
    return bool(re.fullmatch(r"problem_\d+", path.stem)) and not _is_a_problem(path)


def paired(name: str, solution: Path, problems: Path | None, candidates: Sequence[Path]) -> Entry:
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
