"""A worker that is a clean process, to which the caller's op is sent. It can use a GPU whatever the caller has done."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from opcheck.compat import COMPILER_MODULE
from opcheck.source.namespace import Unreachable
from opcheck.workers import module_state
from opcheck.workers.limits import Deadline, Died
from opcheck.workers.pickling import Import, Pickled, can_pack, pack
from opcheck.workers.process import Process, WorkerError
from opcheck.workers.spares import Surroundings, discard_spares, shared_spares
from opcheck.workers.subject import Host


class CleanWorkers:
    """Calling it gives a worker. With `import_script`, the worker imports the caller's script and is not sent it."""

    def __init__(
        self, subject: Host, jobs: int, cores: int, deadline: Deadline, compiler: bool, import_script: bool = False
    ) -> None:
        self.subject, self.jobs, self.import_script = subject, jobs, import_script
        self.imports = pack(subject, import_script).imports
        ahead = [*self.imports, Import(COMPILER_MODULE)] if compiler else self.imports
        self.spares = shared_spares(ahead, subject.device, deadline, cores)
        self.surroundings = Surroundings.here()
        self.pickled: Pickled | None = None

    def __call__(self) -> Process:
        try:
            process = self.spares.take()
        except (Died, WorkerError):
            discard_spares(self.subject.device)
            raise
        try:
            if self.pickled is None:
                self.pickled = self._pack_for(process)
                self.spares.reserve_for(self.jobs)
            if problems := process.ask(functools.partial(_open, self.surroundings, self.pickled)):
                raise Unreachable(problems[0])
        except BaseException:
            process.kill()
            raise
        return process

    def _pack_for(self, process: Process) -> Pickled:
        """The subject, with whatever the caller has changed in the modules that a fresh import gives."""
        [fresh] = process.ask(functools.partial(_import_afresh, self.surroundings, self.imports))
        changes = module_state.changes(fresh, can_pack)
        registering = [*filter(can_pack, module_state.registering_modules(fresh))]
        return pack((self.subject, changes, registering), self.import_script, changes.values())


def give_subject(used: Process, subject: Host) -> None:
    """To a worker that has had another subject of the same op, and so has the caller's changes to its modules."""
    if problems := used.ask(functools.partial(_open, Surroundings.here(), pack((subject, {}, [])))):
        raise Unreachable(problems[0])


def _import_afresh(
    surroundings: Surroundings, imports: Sequence[Import], _: object
) -> Iterator[module_state.Fingerprints]:
    surroundings.enter()
    surroundings.load(imports)
    yield module_state.fingerprints()


def _open(surroundings: Surroundings, pickled: Pickled, _: object) -> Iterator[Host | str]:
    surroundings.enter()
    try:
        subject, changes, _ = pickled.open()
    except Unreachable as error:
        yield str(error)
        return
    module_state.apply(changes)
    yield subject
