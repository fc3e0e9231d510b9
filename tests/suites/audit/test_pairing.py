from pathlib import Path

import pytest

from opcheck.errors import UsageError
from opcheck.suites.audit.pairing import entries


def write(*paths, text):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.fixture(autouse=True)
def problems(interpreted):
    write(
        "bench/level1/1_Add.py", "bench/level1/10_Mul.py", "bench/level2/1_Conv.py", "bench/own.py", text="get_inputs"
    )


def found(*targets):
    rows = entries([*map(Path, targets)], Path("bench"))
    return {row.name: row.problem.name if row.problem else row.obstacle for row in rows}


@pytest.mark.parametrize(
    ("solution", "problem"),
    [
        ("run/level_1_problem_1_sample_0_kernel.py", "1_Add.py"),
        ("run/level_2_problem_1_sample_3_kernel.py", "1_Conv.py"),
        ("run/level_1/problem_10.py", "10_Mul.py"),
        ("run/10_Mul_new.py", "10_Mul.py"),
        ("run/1_Conv.py", "1_Conv.py"),
        ("run/own.py", "own.py"),
        ("run/problem_1.py", "its problem could be bench/level1/1_Add.py or bench/level2/1_Conv.py"),
        ("run/level_2_problem_10_sample_0_kernel.py", "bench has no problem 10 of level 2"),
        ("run/fast.py", "bench has no problem named fast.py, and that name holds no problem's number"),
    ],
)
def test_a_solution_is_paired_by_its_name(solution, problem):
    write(solution, text="ModelNew")
    assert found("run") == {Path(solution).stem: problem}


def test_other_runs_in_the_folder_of_problems_hide_no_problem():
    name = "level_1_problem_10_sample_0_kernel"
    write(f"bench/runs/a/{name}.py", f"bench/runs/b/{name}.py", text="ModelNew")
    assert found("bench/runs/a") == {name: "10_Mul.py"}


def test_a_failed_generation_gets_its_row():
    write("run/level_1/problem_10.py", text="")
    write("run/level_1/problem_1.py", text="get_inputs")
    assert found("run") == {"problem_10": "10_Mul.py"}


def test_a_link_goes_by_its_own_name():
    write("elsewhere/kernel.py", text="ModelNew")
    Path("run").mkdir()
    Path("run/level_2_problem_1_sample_0_kernel.py").symlink_to("../elsewhere/kernel.py")
    Path("run/level_2_problem_2_sample_0_kernel.py").symlink_to("../elsewhere/gone.py")
    conv, gone = found("run").values()
    assert conv == "1_Conv.py" and "is a link to nothing" in gone


def test_a_folder_gives_its_solutions_in_order_and_nothing_else():
    write(
        "run/level_1_problem_10_sample_0_kernel.py",
        "run/level_1_problem_2_sample_0_kernel.py",
        "run/helper.py",
        text="",
    )
    write("run/test_own.py", "run/.cache/own.py", "run/a/own.py", "run/b/own.py", text="ModelNew")
    kernels = [f"level_1_problem_{number}_sample_0_kernel" for number in (2, 10)]
    assert [*found("run")] == ["run/a/own", "run/b/own", *kernels]


@pytest.mark.parametrize(
    ("target", "words"), [("missing", "no file or folder missing"), ("bench", "holds no solution")]
)
def test_a_wrong_path_is_named(target, words):
    with pytest.raises(UsageError, match=words):
        found(target)
