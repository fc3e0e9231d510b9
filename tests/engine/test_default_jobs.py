"""How many jobs `opcheck.check` takes where the user names no number."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from opcheck.api import settings_for
from opcheck.workers.jobs import jobs_that_fit

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    def pretend(cores=16, free_on_the_gpu=80, host=128, cuda_has_started=True):
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        monkeypatch.setattr("opcheck.workers.jobs.usable_cores", lambda: cores)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=host * GIB))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: cuda_has_started)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_on_the_gpu * GIB, 80 * GIB))

    return pretend


@pytest.mark.parametrize(
    ("differences", "jobs"),
    [
        ({}, 4),
        ({"cores": 256}, 4),
        ({"cores": 8}, 2),
        ({"cores": 2}, 1),
        ({"free_on_the_gpu": 23}, 2),
        ({"free_on_the_gpu": 3}, 1),
        ({"host": 64}, 3),
        ({"host": 16}, 1),
        ({"cuda_has_started": False}, 1),
    ],
    ids=str,
)
def test_the_scarcest_of_cores_and_memory_decides(machine, differences, jobs):
    machine(**differences)
    assert jobs_that_fit("cuda:0") == jobs


def test_the_cpu_and_an_xdist_worker_get_one_job(machine, monkeypatch):
    machine()
    assert jobs_that_fit("cpu") == 1
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw0")
    assert jobs_that_fit("cuda:0") == 1


def test_a_number_that_the_user_gives_wins(machine):
    machine()
    assert [settings_for("cuda:0", jobs=jobs).jobs for jobs in (None, 1, 9)] == [4, 1, 9]
