"""The tolerance rule: how far a correct op may be from the float64 result. docs/reference/tolerance.md explains it.

`noise` says how large one rounding is, and `steps` disturbs a computation by that. `trusted` runs the reference with
such disturbances, and `oracle` judges a result by what they do to it: element by element, apart from those in
`undecided`, and all together with `trends`. `formats` recognises an op that computes in less than its dtypes show.
"""

from opcheck.compare.oracle import Oracle
from opcheck.compare.steps import Steps
from opcheck.compare.trusted import Results, Trusted

__all__ = ["Oracle", "Results", "Steps", "Trusted"]
