"""Stands in for torch's OpInfo database, with entries whose faults are known."""

import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import torch


def sound(x, y):
    return x + y


def ignores_strides(x, y):
    return x + y.as_strided(y.shape, (y.shape[1], 1))


def views_by_accident(x, y):
    return x.view(-1) + 1


def is_a_view(x, y):
    return x.view(-1)


def states_its_needs(x, y):
    if not x.is_contiguous():
        raise RuntimeError("x must be contiguous")
    return x + y


def mistakes_a_layout(x, y):
    if x.stride(0) < x.stride(1):
        raise RuntimeError("unsupported memory format")
    return x + y


def seeded_noise(x, y):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return torch.empty_like(x).uniform_()


def crashes(x, y):
    if y.storage_offset():
        os.kill(os.getpid(), signal.SIGSEGV)
    return x + y


def hangs(x, y):
    while x.stride(-1) == 2:
        time.sleep(1)
    return x + y


def spoils_the_worker(x, y):
    """As a stray kernel does to a GPU context, it leaves the process unable to make the next entry's samples."""
    torch.randn = None
    return x + y


def jiterator_like(x, y):
    if type(x) is not torch.Tensor:
        os.abort()
    return x + y


def interrupts_once(x, y):
    if (marker := Path(os.environ["INTERRUPT_MARKER"])).exists():
        pid = int(marker.read_text())
        marker.unlink()
        os.kill(pid, signal.SIGINT)
        time.sleep(30)
    return x + y


@torch.library.custom_op("planted_sweep::copied", mutates_args=())
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@copied.register_fake
def _(x):
    return x.new_empty(x.shape)


def wrong_fake(x, y):
    return copied(x)


def wrong_fake_too(x, y):
    return copied(y)


def entry(op, dtypes=(torch.float32,)):
    def sample_inputs(info, device, dtype, requires_grad):
        for shape in ((1, 1), (3, 4)):
            x, y = torch.randn(2, *shape, dtype=dtype, device=device)
            yield SimpleNamespace(input=x.clone(), args=(y.clone(),), kwargs={})

    return SimpleNamespace(
        name=op.__name__,
        variant_test_name="" if dtypes else "elsewhere",
        op=op,
        has_nondeterministic_output=False,
        supported_dtypes=lambda device: dtypes,
        sample_inputs_func=sample_inputs,
    )


OPS = sound, ignores_strides, views_by_accident, is_a_view, states_its_needs, seeded_noise, crashes, hangs
OPS += mistakes_a_layout, spoils_the_worker, jiterator_like, interrupts_once, wrong_fake, wrong_fake_too
op_db = [*map(entry, OPS), entry(sound, dtypes=())]
