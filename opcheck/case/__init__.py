"""Cases as plain data: enough to rebuild every input, bit for bit and stride for stride, in any process."""

from opcheck.case.call import Call, Case, Input
from opcheck.case.dense import Dense
from opcheck.case.layout import CONTIGUOUS, LAYOUTS, Layout
from opcheck.case.sparse import FORMATS, Sparse
from opcheck.case.values import KINDS, PATTERNS, Explicit, Fill

__all__ = [
    "CONTIGUOUS",
    "FORMATS",
    "KINDS",
    "LAYOUTS",
    "PATTERNS",
    "Call",
    "Case",
    "Dense",
    "Explicit",
    "Fill",
    "Input",
    "Layout",
    "Sparse",
]
