"""A mutant may crash, hang or spoil memory, so each question about one gets a process."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import psutil

multiprocessing.set_forkserver_preload(["opcheck.api", "triton"])  # a fork of the caller could not use the GPU


def _answer(judge, folder, pickled_args):
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True  # two sources may share a path, a size and a second
    sys.path.insert(0, str(folder))  # opcheck's workers import the mutant from there too
    os.environ["OPCHECK_DIR"] = str(folder / "findings")
    answer = judge(importlib.import_module("mutant"), *pickle.loads(pickled_args))
    (folder / "answer").write_bytes(pickle.dumps(answer))


def in_a_process(judge, source, subject, device, *args, folder=None, seconds=120, on_death=None):
    """`judge(module, subject, device, *args)` for a module with that source, or `on_death` after a crash or a hang."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = folder or Path(temporary)
        (folder / "mutant.py").write_text(source)
        (answer := folder / "answer").unlink(missing_ok=True)
        context = multiprocessing.get_context("fork" if device == "cpu" else "forkserver")
        process = context.Process(target=_answer, args=(judge, folder, pickle.dumps((subject, device, *args))))
        process.start()
        process.join(seconds)
        if process.is_alive():
            workers = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.join()
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
        return pickle.loads(answer.read_bytes()) if answer.exists() else on_death
