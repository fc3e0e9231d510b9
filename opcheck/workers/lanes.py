"""One process for each core, each of which takes the next entry when it has finished its last."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch

from opcheck.workers.child import die_with_parent
from opcheck.workers.limits import Deadline
from opcheck.workers.process import POLL_SECONDS, kill_group


@dataclass(frozen=True)
class Lost:
    """In place of an answer: the lane itself broke, and another has taken its place."""

    reason: str


class Lanes:
    """Each lane enters `start()` once, and answers every request with the function that it gives."""

    def __init__(
        self, count: int, start: Callable[[], AbstractContextManager[Callable[[Any], Any]]], deadline: Deadline
    ) -> None:
        self.count, self.start, self.deadline = count, start, deadline
        self._processes: dict[Connection, Any] = {}

    def map(self, requests: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Each request with its answer, in the order in which they finish."""
        waiting, busy = deque(requests), dict[Any, Any]()
        while waiting or busy:
            while waiting and len(busy) < self.count:
                lane = next((lane for lane in self._processes if lane not in busy), None) or self._open()
                busy[lane] = waiting.popleft()
                with contextlib.suppress(ConnectionError):  # receiving will fail too
                    lane.send(busy[lane])
            self.deadline.enforce()
            ready = wait(list(busy), POLL_SECONDS)
            for lane in [lane for lane in busy if lane in ready]:
                try:
                    answer = lane.recv()
                except (EOFError, ConnectionError):
                    answer = Lost("the process that ran it was killed")
                if isinstance(answer, Lost):
                    self._close(lane)
                yield busy.pop(lane), answer

    def close(self) -> None:
        for lane in list(self._processes):
            self._close(lane)

    def _open(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, ours))
        with theirs, warnings.catch_warnings(action="ignore"):  # about forking with threads; a lane uses none of them
            process.start()
        self._processes[ours] = process
        return ours

    def _close(self, lane: Connection) -> None:
        process = self._processes.pop(lane)
        # Its workers would end with it, but not what they have started, such as a compiler.
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(process.pid).suspend()  # or it would replace them
            for descendant in psutil.Process(process.pid).children(recursive=True):
                kill_group(descendant.pid)
        process.kill()
        process.join()
        lane.close()

    def _serve(self, connection: Connection, other_end: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the parent ends its lanes, once it has their results
        die_with_parent()
        for inherited in (other_end, *self._processes):
            inherited.close()
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        with contextlib.suppress(EOFError, ConnectionError):
            try:
                with self.start() as answer:
                    while True:
                        connection.send(answer(connection.recv()))
            except Exception:
                connection.send(Lost(f"opcheck failed: {traceback.format_exc()[-1500:]}"))
