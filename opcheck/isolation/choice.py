"""Which kind of worker a spec gets."""

from __future__ import annotations

import copy
import functools
import os
from dataclasses import replace

import torch

from opcheck.case.store import Address
from opcheck.errors import require_known
from opcheck.isolation.worker import Died, ForkedWorker, Subject, TemplateWorker, Worker
from opcheck.source.namespace import Unreachable
from opcheck.source.spec_file import spec_from_source, spec_source
from opcheck.targets import load_address

ISOLATIONS = ("auto", "fork", "template", "none")


def start_worker(subject: Subject, isolation: str) -> tuple[Worker, str | None]:
    """A worker, and a note for the report if it is not a separate process."""
    require_known("isolation", isolation, ISOLATIONS)
    if isolation == "none" or not hasattr(os, "fork"):
        reason = "isolation is off" if isolation == "none" else "this system cannot fork"
    elif isolation == "fork" or (isolation == "auto" and not _has_accelerator()):
        return ForkedWorker(subject), None
    else:
        try:
            spec = subject.spec
            load = functools.partial(_load, spec.address or spec_source(spec), subject.device)
            worker = TemplateWorker(subject, load)
            worker.start()
            return worker, None
        except Unreachable as error:
            reason = f"no other process can import {error}"
        except (Died, RuntimeError) as error:
            reason = f"loading it in another process failed ({str(error).strip().splitlines()[-1]})"
    # A module's forward may write to its buffers, which are the caller's.
    spec = subject.spec
    copies = {
        name: copy.deepcopy(m) for name in ("op", "reference") if isinstance(m := getattr(spec, name), torch.nn.Module)
    }
    subject = replace(subject, spec=replace(spec, **copies))  # type: ignore[arg-type]
    return Worker(subject), f"The op ran in this process, where a crash or a hang would end the run: {reason}."


def _has_accelerator() -> bool:
    # Counting CUDA devices, unlike is_available(), leaves the caller free to fork for its own purposes.
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and torch.get_device_module(accelerator).device_count() > 0


def _load(where: Address | str, device: str) -> Subject:
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    return Subject(load_address(where) if isinstance(where, Address) else spec_from_source(where), device)
