"""`opcheck audit`: verdicts on generated kernels. docs/architecture.md says which file does what."""

from opcheck.checks.registry import add_special_checks
from opcheck.suites.audit.fallback import FallbackCheck
from opcheck.suites.audit.problem import ProblemCheck

PROBLEM, FALLBACK = CHECKS = ProblemCheck(), FallbackCheck()
# Here, since the spec file of a saved case imports this package before its check is looked up.
add_special_checks(*CHECKS)
