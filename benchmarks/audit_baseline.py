"""A second opinion on an audit's findings that does not use opcheck. It needs a GPU.

    python benchmarks/audit_baseline.py KERNELBENCH_FOLDER SOLUTION...

For each kind of input it prints how far the solution is from the problem in float64, and beside that how far the
problem itself is in float32. Both are the largest error as a share of the largest element. A fault stands far out.
"""

import argparse
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

VALUES = {
    "own": lambda x: x,
    "normal": torch.randn_like,
    "negative": lambda x: -0.5 - torch.randn_like(x).abs(),
    "large": lambda x: 100 * torch.randn_like(x),
    "shifted": lambda x: 1000 + torch.randn_like(x),
    "tiny": lambda x: torch.randn_like(x) / 1000,
    "integers": lambda x: torch.randn_like(x).round(),
    "zeros": torch.zeros_like,
}


def with_floats(change, inputs):
    return [change(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]


def error(got, exact):
    if got.shape != exact.shape:
        return f"shape {list(got.shape)} for {list(exact.shape)}"
    return f"{((got - exact).abs_().max() / exact.abs().max().clamp(min=1e-30)).item():.1e}"


def move_constant_parameters(model):
    for parameter in model.parameters():
        if (parameter == 0).all() or (parameter == 1).all():
            parameter += torch.linspace(0.25, 0.5, parameter.numel(), device="cuda").view(parameter.shape)


@torch.no_grad()
def compare(problem_file, solution_file):
    problem = runpy.run_path(str(problem_file))
    solution = runpy.run_path(str(solution_file), init_globals=problem)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def built(model_class):
        torch.manual_seed(42)
        return model_class(*problem["get_init_inputs"]()).cuda()

    models = new, single, double = (
        built(solution["ModelNew"]),
        built(problem["Model"]),
        built(problem["Model"]).double(),
    )
    with torch.device("cuda"):
        own = problem["get_inputs"]()

    def show(name, inputs):
        got = new(*with_floats(torch.clone, inputs))
        exact = double(*with_floats(torch.Tensor.double, inputs))
        print(f"  {name:10} solution {error(got, exact):8} problem {error(single(*inputs), exact)}", flush=True)

    for name, change in VALUES.items():
        show(name, with_floats(change, own))
    for model in models:
        move_constant_parameters(model)
    show("parameters", own)


def in_a_process(problems, solution):
    done = subprocess.run([sys.executable, __file__, "--here", problems, solution], capture_output=True, text=True)
    last_words = "".join(f"  {line}\n" for line in done.stderr.splitlines()[-3:]) if done.returncode else ""
    return f"{solution.name}\n{done.stdout}{last_words}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("solutions", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        [solution] = given.solutions
        level, number = re.findall(r"\d+", solution.name)[:2]
        [problem] = given.problems.glob(f"level{level}/{number}_*.py")
        compare(problem, solution)
    else:
        with ThreadPoolExecutor(given.jobs) as pool:
            for text in pool.map(lambda solution: in_a_process(given.problems, solution), given.solutions):
                print(text, end="", flush=True)
