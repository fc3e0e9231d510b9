"""The pytest plugin. Every pytest run imports it, so nothing here imports torch until a test needs it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator

import pytest

from opcheck.plugin import collection, delivery, options, sharing
from opcheck.plugin.recording import Recording
from opcheck.plugin.summary import Summary
from opcheck.support.interrupts import sigterm_as_interrupt
from opcheck.workers import gpus


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before any conftest.py can start CUDA. xdist has named the worker in the environment, but not yet in the config.
    if "PYTEST_XDIST_WORKER" in os.environ and options.uses_opcheck(early_config):
        gpus.spread()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", options.MARKER)
    options.project(config)  # refuses bad settings before anything runs
    register = config.pluginmanager.register
    register(collection, "opcheck-collection")
    register(delivery, "opcheck-delivery")
    register(sharing, "opcheck-sharing")
    if namespaces := config.option.opcheck_record:
        register(Recording(config, namespaces), "opcheck-recording")
    if not hasattr(config, "workerinput"):
        register(summary := Summary(config), "opcheck-summary")
        if summary.files:  # so that a cancelled job still writes them
            config.add_cleanup((stack := contextlib.ExitStack()).close)
            stack.enter_context(sigterm_as_interrupt())
    elif options.uses_opcheck(config):
        gpus.spread()


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    workers = yield
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ or not options.uses_opcheck(config):
        return workers
    project = options.project(config)
    if project.options.get("devices") == ("cpu",):
        return workers
    return min(workers, gpus.room_for_workers(project.gpu_gib_per_worker) or workers)
