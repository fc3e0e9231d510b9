"""How many jobs a run has by default."""

import types

import pytest

from opcheck.workers import jobs


@pytest.mark.parametrize(("cores", "busy", "expected"), [(16, 0, 4), (16, 16, 4), (8, 5, 3), (8, 8, 2), (2, 2, 1)])
def test_a_run_takes_the_free_cores_and_keeps_a_part_of_a_busy_machine(cores, busy, expected, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    monkeypatch.setattr(jobs, "usable_cores", lambda: cores)
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [100] * busy + [0] * (cores - busy))
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=2**40))
    assert jobs.default_jobs("cpu") == expected
