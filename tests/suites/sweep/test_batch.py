"""The loop that a sweep and an audit share."""

import contextlib
import os
import time

import psutil
import pytest
import torch

from opcheck import Spec
from opcheck.engine import Settings
from opcheck.model.findings import Run
from opcheck.suites.sweep.batch import Batch


class Crowded(Batch):
    """`large` is checked only if no other lane is alive, and `hopeless` never."""

    def _blank_run(self, name):
        return Run(Spec(torch.clone, name=name), "cpu", 0)

    def _may_lack_room(self, run):
        return bool(run.unchecked)

    @contextlib.contextmanager
    def _start_lane(self):
        yield self._answer

    def _answer(self, name):
        with (self.settings.folder / "tries").open("a") as tries:
            print(name, file=tries)
        time.sleep(0.5)  # until the other lane has started
        lanes = {child.pid for child in psutil.Process().parent().children()} - self.other_children
        fits = name == "small" or (name == "large" and lanes == {os.getpid()})
        return self._blank(name, unchecked="" if fits else "no memory")


@pytest.mark.parametrize(("jobs", "tries"), [(1, 3), (2, 5)])
def test_an_entry_that_may_have_lacked_room_runs_once_more_alone(tmp_path, jobs, tries):
    batch = Crowded(Settings(jobs=jobs, folder=tmp_path), ["large", "small", "hopeless"], ())
    batch.other_children = {child.pid for child in psutil.Process().children()}
    runs = batch.run(lambda *_: None)
    assert {run.op: run.unchecked for run in runs} == {"large": "", "small": "", "hopeless": "no memory"}
    assert len((tmp_path / "tries").read_text().split()) == tries
