"""How small findings get, how they are told apart, and what they say."""

import base64
import dataclasses
import random
import re

import numpy
import pytest
import torch
from expecttest import assert_expected_inline

import opcheck
from opcheck.engine import Settings, run_spec


def findings(op, reference, **options):
    torch.manual_seed(0)
    return opcheck.check(op, (torch.randn(32, 64),), reference=reference, raise_exception=False, **options).findings


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("wrong_when_transposed", (2, 2)), ("wrong_on_one_value", (1, 1))])
def test_faults_shrink_to_their_smallest_input_on_19_of_20_seeds(name, size, faulty, project):
    spec = opcheck.check(faulty.double, (torch.randn(32, 64),), reference=lambda x: x + x, max_examples=1).spec
    spec = dataclasses.replace(spec, op=getattr(faulty, name))
    shapes = []
    for seed in range(20):
        settings = Settings(seed=seed, max_examples=20, checks=["dense", "layout"], folder=project / str(seed))
        settings = dataclasses.replace(settings, isolation="none")  # it saves hundreds of processes
        (finding,) = run_spec(spec, settings).findings
        shapes.append(torch.atleast_2d(finding.args[0]).shape)
    assert shapes.count(size) >= 19, shapes


@pytest.mark.slow
def test_a_threshold_is_found_exactly(faulty):
    (finding,) = findings(faulty.drops_tail, faulty.double)
    assert finding.args[0].shape == (33,)


@pytest.mark.slow
def test_a_finding_names_the_difference_from_a_passing_input(faulty):
    (finding,) = findings(faulty.wrong_when_transposed, faulty.double)
    assert "Fails when x is transposed, and passes without that." in finding.message
    assert finding.args[0].stride() == (1, 2)


@pytest.mark.slow
def test_two_causes_give_two_findings(faulty):
    found = findings(faulty.two_faults, faulty.double)
    assert sorted((finding.check, finding.kind) for finding in found) == [("dense", "crash"), ("layout", "values")]


@pytest.mark.slow
def test_the_same_seed_gives_the_same_run(faulty, project):
    def run(seed, folder):
        report = opcheck.check(
            faulty.drops_tail,
            (torch.ones(4, 8),),
            reference=faulty.double,
            seed=seed,
            raise_exception=False,
            folder=folder,
        )
        return (
            report.runs[0].tallies,
            report.runs[0].coverage,
            [f.case.read_text().count("values") for f in report.findings],
        )

    assert run(3, project / "a") == run(3, project / "b") != run(4, project / "c")


@pytest.mark.slow
def test_a_saved_failure_runs_first(faulty):
    assert not findings(faulty.segfaults, faulty.double, max_examples=1)
    assert findings(faulty.segfaults, faulty.double)
    assert [finding.kind for finding in findings(faulty.segfaults, faulty.double, max_examples=1)] == ["crash"]


def test_findings_raise_with_the_readable_report(faulty):
    with pytest.raises(AssertionError, match=r"(?s)\[layout\] ignores_strides.*opcheck replay") as caught:
        opcheck.check(faulty.ignores_strides, (torch.randn(4, 8),), reference=faulty.double)
    assert isinstance(caught.value, opcheck.ConformanceError)
    assert not caught.value.report.ok


@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_the_caller_is_left_as_it_was(isolation):
    def state():
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist(), settings

    x = torch.randn(4, 8, requires_grad=True)
    values, before = x.detach().clone(), state()
    opcheck.check(lambda x: x.mul_(torch.rand(()) + random.random()), (x,), isolation=isolation, max_examples=20)
    assert state() == before
    assert torch.equal(x, values)
    assert x.grad is None


@pytest.mark.slow
def test_a_message_stays_text_in_the_script(faulty, standalone, project):
    text = '"""\'\'\'\r\x0c\x1b[2J\nopen("ran", "w")'
    (finding,) = findings(faulty.ignores_strides, faulty.double, name=f"../{text}")
    assert finding.script.parent == project / ".opcheck"
    assert "AssertionError" in standalone(finding.script).stderr
    assert all(line.startswith("#") for line in finding.script.read_text().splitlines() if '"ran"' in line)


@pytest.mark.slow
def test_the_repro_script(faulty):
    (finding,) = findings(faulty.wrong_when_transposed, faulty.double)
    text = finding.script.read_text(encoding="utf-8").replace("±", "+/-")
    assert_expected_inline(
        text.partition("# The rest is support code.")[0],
        """\
# The layout check failed. This script fails until that is mended.
#
# wrong_when_transposed: output[0, 1]: got 6, expected 4 +/- 9.4e-05 as on contiguous copies (2 of 4 float32 elements differ)
# Fails when x is transposed, and passes without that.

from __future__ import annotations

import dataclasses
import math
import sys
import torch
from collections.abc import Mapping


def inputs(**around):
    return {
        'x': strided(torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float32), stride=(1, 2), offset=0, **around),
    }


def contiguous_inputs(**around):
    return {
        'x': strided(torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float32), stride=(2, 1), offset=0, **around),
    }


def main():
    expected = run(op, contiguous_inputs())
    got = run(op, inputs())
    assert_close(got, 'output', expected['output'], bound=torch.tensor([[7.003608834564397e-05, 9.353205914029224e-05], [8.013402436301322e-05, 0.00014425073017332657]], dtype=torch.float64))
    print('Passed.')


""",
    )


def test_a_module_that_runs_in_this_process_keeps_its_buffers():
    norm = torch.nn.BatchNorm1d(6)
    opcheck.check(norm, (torch.randn(4, 6),), isolation="none", max_examples=5)
    assert norm.num_batches_tracked == 0


GUARDED = """
import torch, opcheck

if __name__ == "__main__":
    torch.manual_seed(0)
    W, TABLE = torch.randn(6), []
    TABLE.append(2.0)

    def op(x):
        return x * W * TABLE[0] + 1

    report = opcheck.check(op, (torch.ones(6),), reference=lambda x: 2 * x * W, raise_exception=False, max_examples=3)
    print(report.findings[0].script)
"""


@pytest.mark.slow
def test_the_script_sets_up_an_op_as_its_program_did(python, standalone, project):
    (project / "program.py").write_text(GUARDED)
    script = python("program.py").stdout.strip()
    assert "AssertionError" in standalone(script).stderr
    (project / "program.py").write_text(GUARDED.replace(" + 1", ""))
    assert standalone(script).stdout == "Passed.\n"


WITH_A_COMMAND_LINE = """
import argparse, sys, torch, opcheck

FACTOR, SHIFT = 2, 0


def op(x):
    return FACTOR * x + SHIFT


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("factor", type=int)
    parser.add_argument("token")
    given = parser.parse_args()
    FACTOR = given.factor
    for SHIFT in [1]:
        report = opcheck.check(op, (torch.ones(6),), reference=lambda x: 2 * x, raise_exception=False, max_examples=3)
    print(report.findings[0].script)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "parsed"),
    [("int(given.factor)", "parser.parse_args()"), ("int(given['factor'])", "vars(parser.parse_args())"),
     ("read(given)", "parser.parse_args()"), ("parsed(**given)", "{'text': parser.parse_args().factor}")],
)  # fmt: skip
def test_the_script_leaves_out_the_text_of_an_option_that_the_op_does_not_name(
    python, standalone, project, factor, parsed
):
    program = WITH_A_COMMAND_LINE.replace("FACTOR * x", f"{factor} * x").replace("parser.parse_args()", parsed)
    program = program.replace(", type=int", "").replace("FACTOR = given.factor", "")
    (project / "helper.py").write_text("def read(options):\n    return int(options.factor)\n")
    (project / "parsing.py").write_text("def parsed(text='2'):\n    return int(text)\n")
    (project / "program.py").write_text(f"from helper import read\nfrom parsing import parsed{program}")
    script = python("program.py", "3", "secret").stdout.strip()
    assert "AssertionError: output is\ntensor([4.])" in standalone(script).stderr
    saved = "".join(path.read_text() for path in project.glob(".opcheck/*.*"))
    pickles = [base64.b64decode(text) for text in re.findall(r"unpickled\(.([\w+/=]{20,})", saved)]
    assert not any(b"secret" in data for data in [saved.encode(), *pickles])


@pytest.mark.slow
def test_the_script_keeps_what_the_op_got_from_a_command_line_or_a_loop(python, standalone, project):
    (project / "program.py").write_text(WITH_A_COMMAND_LINE)
    script = python("program.py", "3", "secret").stdout.strip()
    assert "AssertionError: output is\ntensor([4.])" in standalone(script).stderr
    assert not any("secret" in path.read_text() for path in project.glob(".opcheck/*.*"))
    (project / "program.py").write_text(WITH_A_COMMAND_LINE.replace("FACTOR * x + SHIFT", "2 * x"))
    assert standalone(script).stdout == "Passed.\n"


def test_a_finding_shows_the_arguments_that_do_not_vary():
    spec = opcheck.Spec(torch.roll, lambda x, shifts: x, args={"x": opcheck.Tensor(3)}, kwargs={"shifts": (1,)})
    assert "shifts: (1,)" in str(opcheck.Report([run_spec(spec, Settings(max_examples=2))]))


def test_each_lambda_has_a_name_of_its_own():
    (finding,) = findings(lambda x: x * 3, torch.neg, max_examples=2)
    assert finding.op == "lambda x: x * 3"
