"""opcheck's verdict on a mutant."""

import operator
from unittest import mock

import torch
from behaviour import calls_of
from table import NO_VERDICT, PASSES

import opcheck
import opcheck.api
from opcheck.engine.replay import replay
from opcheck.errors import Interrupted
from opcheck.triage.investigate import Investigator


def key_of(finding):
    """With the dtypes and which tensors are strided, or one fault of the original's would hide every wrong value."""
    tensors = [(each.dtype, each.is_contiguous()) for each in finding.args if torch.is_tensor(each)]
    return f"{finding.check}/{finding.kind}", frozenset(tensors)


def stopping_at_a_finding(known):
    """As Ctrl-C would, once a failure has been reproduced. Shrinking takes longer, and can withdraw only a hang."""
    note_pending = Investigator._note_pending

    def note_and_stop(self, *args):
        note_pending(self, *args)
        if self._pending and key_of(self._pending) not in known:
            raise KeyboardInterrupt

    return mock.patch.object(Investigator, "_note_pending", note_and_stop)


def first(module, subject, device, known):
    """The verdict, the report, and the key and saved case of the first finding that is not `known`."""
    example = calls_of(subject)[0]
    op, args = operator.attrgetter(subject.op)(module), example.args(subject, device)
    with stopping_at_a_finding(known):
        try:
            report = opcheck.check(op, args, example.kwargs, reference=subject.reference, jobs=1, raise_exception=False)
        except Interrupted as interrupted:
            report = interrupted.report
        except opcheck.UsageError as error:
            return NO_VERDICT, str(error), None, None
    if new := [each for each in report.findings if key_of(each) not in known]:
        return key_of(new[0])[0], str(report), key_of(new[0]), new[0].case
    return PASSES if report.ok or report.findings else NO_VERDICT, str(report), None, None


def is_absent(module, subject, device, case):
    """Whether a saved case has no finding with this module in the mutant's place."""
    return not replay(case, opcheck.api.settings_for(device)).findings
