"""The kinds of failure, and of reason to skip a case or to withhold a pass. Repro scripts embed these classes.

The values of `Kind` and `Family` are written to reports and to known failures, so they never change.
"""

from __future__ import annotations

from enum import Enum, StrEnum, auto


class Kind(StrEnum):
    """What went wrong. A check adds kinds of its own with a subclass."""

    @property
    def is_silent(self) -> bool:
        """Whether a program would go on with a wrong value, and no sign of it."""
        return True


class Wrong(Kind):
    """The kinds that several checks share."""

    VALUES = "values"
    PRECISION = "precision"  # the values are right only for a coarser format than the dtypes show
    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    STRIDES = "strides"
    TYPE = "type"
    ALIASING = "aliasing"
    MUTATION = "mutation"
    SILENT_WRITE = "silent write"  # one that autograd is not told of


class Unportable(Kind):
    """A tensor subclass does not survive being saved, or being traced."""

    UNSAFE = "unsafe"  # torch.load refuses it with weights_only
    CONTEXT = "context"  # what __tensor_flatten__ gives beside the tensors cannot be compared


class SolutionFault(Kind):
    """Of a solution in an audit."""

    LOAD = "does not load"
    PATCH = "patches torch"
    PARAMETERS = "parameters"  # it is wrong only once they are drawn
    FALLBACK = "fallback"
    UNFINISHED = "unfinished"  # work goes on, or has yet to begin, when the call returns


class Fatal(Kind):
    """After one of these, the process that ran the op is gone or can no longer be trusted."""

    CRASH = "crash"
    DEVICE_ERROR = "device error"
    HANG = "hang"
    OUT_OF_MEMORY = "out of memory"


class Raises(str):
    """The op raised. There is one such kind for each class of exception, as in "raises ValueError"."""

    @classmethod
    def of(cls, error: BaseException) -> Raises:
        return cls.named(type(error).__name__)

    @classmethod
    def named(cls, name: str) -> Raises:
        return cls(f"raises {name}")


def kind_names() -> list[str]:
    """The kinds of every check that has been imported, apart from `Raises`."""
    return [kind.value for kinds in Kind.__subclasses__() for kind in kinds]


class SkipKind(Enum):
    """Why a case was neither passed nor failed. The verdict goes by this, and the reader gets a sentence too."""

    NOT_APPLICABLE = auto()  # the check has nothing to say about this op, or about this call
    OUTSIDE = auto()  # the call is outside the op's domain, so no other check applies either
    REFUSED = auto()  # the op has a limit there
    LIMIT = auto()  # the op cannot do what the check asks, and the reason is the text of that limit
    NOT_BUILT = auto()  # the op would have to compile another kernel, which the run cannot afford
    RANDOM = auto()
    NOTHING_TO_COMPARE = auto()
    NOTHING_TO_VARY = auto()  # the call lacks what the check would vary, so it cannot show the check's fault
    BLOCKED = auto()  # another check failed on this call
    UNCONFIRMED = auto()  # it failed, but not again in a fresh process
    TOO_LARGE = auto()  # the op ran out of time or memory, which it does not on a smaller call
    UNSUPPORTED = auto()  # a tensor subclass declined the call
    COULD_NOT_RUN = auto()  # the check applies, but something kept it from running
    OUT_OF_TIME = auto()


class Gap(StrEnum):
    """What a run without findings lacks for a pass."""

    NOTHING_RAN = auto()  # the op refused every input, or every case was skipped
    NOT_REACHED = auto()  # in a sweep, no call of the entry reaches the back end
    NOTHING_COMPARED = auto()
    UNCONFIRMED_FAILURES = auto()
    MOSTLY_REFUSED = auto()
    CHECK_NEVER_RAN = auto()  # one that the user asked for in particular
    OUT_OF_TIME = auto()


class Family(StrEnum):
    """What a condition is about, for `depends-on`. A scalar, or a check's option, is a family of its own name."""

    LAYOUT = "layout"
    DTYPE = "dtype"
    VALUES = "values"
    SIZE = "size"
    EMPTY = "empty"
    BROADCAST = "broadcast"
    STRUCTURE = "structure"  # of a sparse tensor
    HISTORY = "history"  # the calls that came before
