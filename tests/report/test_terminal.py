"""Snapshots of the terminal report. EXPECTTEST_ACCEPT=1 rewrites them."""

import io

from expecttest import assert_expected_inline
from rich.console import Console

from opcheck import Report
from opcheck.report.terminal import show


def test_a_report_with_findings(report_of):
    assert_expected_inline(
        str(report_of()),
        """\
op     verdict
scale  FAILS [layout] output[0, 1]: got 6, expected 4, when x is transposed
shift  passes

[layout] scale: output[0, 1]: got 6, expected 4
  Fails when x is transposed, and passes without that.
  scope     beyond (it needs another size, layout, argument or way of calling than your example)
  call      x: float32[2, 2] strides (1, 2) = [[1, 2], [3, 4]]
  got       [[2, 6], [4, 8]]
  expected  [[2, 4], [6, 8]]
  replay    python -m opcheck replay .opcheck/scale-layout-0123abcd.json
  script    python .opcheck/scale-layout-0123abcd.py

Known failure: [leak] scale: the cache is never emptied
  now       leaks 16 bytes on each call
Stale: [dense] shift: wrong on NaN
  No finding matches this known failure; remove it if the fault is mended.

Note: shift: The size n could not be varied.

FAILED: 1 finding; 220 cases passed; 1 known failure""",
    )


def test_a_clean_pass_is_a_few_lines(report_of):
    assert_expected_inline(
        str(Report(report_of().runs[1:])),
        """\
shift on cpu, seed 0: passes
  checked   dense
  notes     The size n could not be varied.
PASSED: no findings in 100 cases""",
    )


def test_the_verbose_report(report_of):
    assert_expected_inline(
        Report(report_of().runs[1:]).verbose(),
        """\
shift on cpu, seed 0: passes

shift on cpu, seed 0
  check     passed  failed  skipped
  dense        100       0        0
  sparse         0       0      100  no result is sparse
  notes     The size n could not be varied.

PASSED: no findings in 100 cases""",
    )


def test_the_other_verdicts(report_of):
    wrong, right = report_of().runs
    wrong.findings = []
    verdicts = [str(Report(runs)).splitlines()[-1] for runs in ([right], [wrong])]
    right.unchecked = "nothing was compiled"
    verdicts.append(str(Report([right])).splitlines()[-1])
    right.interrupted = True
    verdicts.append(str(Report([right])).splitlines()[-1])
    assert_expected_inline(
        "\n".join(verdicts),
        """\
PASSED: no findings in 100 cases
PASSED: no new findings in 120 cases; 1 known failure
NOT CHECKED: shift: nothing was compiled
Interrupted: no findings in 100 cases""",
    )


def test_a_name_cannot_steer_the_terminal(report_of):
    report, screen = report_of("[bold]a\x1b[2J\rb"), io.StringIO()
    show(report, Console(file=screen, force_terminal=False, color_system=None), verbose=False)
    assert screen.getvalue() == f"{report}\n"
    assert screen.getvalue().splitlines()[1].startswith("[bold]a\\x1b[2J\\rb ")


def test_an_ascii_terminal_still_gets_the_report(report_of):
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show(report_of(message="got 6, expected 4 ± 0.1"), Console(file=screen), verbose=False)
    assert b"expected 4 \\xb1 0.1" in screen.buffer.getvalue()
