"""What `sparsify` tells its user: which weights it converted, and which stay dense and why."""

import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from impl.semi_structured.tensor import SemiStructuredTensor

NOT_CHOSEN, ALREADY_SPARSE = "`where` left it out", "it is 2:4 already"

_log = logging.getLogger("impl")
_MOST_NAMED_APART = 3  # of the names that differ only in their numbers


def report(model: nn.Module, converted: list[str], skipped: dict[str, str]) -> None:
    """`skipped` has the reason for each linear layer that was not converted."""
    if not converted:
        causes = [f"skipped {listed(names)}: {reason}" for reason, names in _by_reason(skipped).items()]
        message = "; ".join(causes) or "the model has no nn.Linear or Conv1D layer"
        warnings.warn(f"sparsify converted no layer: {message}", stacklevel=3)
        return
    _log.info("sparsify converted %s", listed(converted))
    sizes = {name: weight.numel() for name, weight in _weights(model).items()}
    reasons = _why_dense(model, skipped)
    total, dense = max(1, sum(sizes.values())), sum(sizes[name] for name in reasons)
    lines = [f"sparsify left {dense / total:.1%} of the weights dense ({dense:,} of {total:,} entries)"]
    for reason, names in _by_reason(reasons).items():
        lines.append(f"  {sum(map(sizes.__getitem__, names)) / total:.1%} in {listed(names)}: {reason}")
    _log.log(logging.WARNING if set(reasons.values()) - {NOT_CHOSEN} else logging.INFO, "\n".join(lines))


def listed(names: Iterable[str]) -> str:
    """A long run such as 'layers.0.up', 'layers.1.up', ... becomes one pattern and its count."""
    runs = defaultdict(list)
    for name in names:
        runs[re.sub(r"\b\d+\b", "*", name)].append(name)
    return ", ".join(
        f"{pattern!r} ({len(run)})" if len(run) > _MOST_NAMED_APART else ", ".join(map(repr, run))
        for pattern, run in runs.items()
    )


def _weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter of two or more dimensions, once."""
    return {name: each for name, each in model.named_parameters() if not nn.parameter.is_lazy(each) and each.dim() > 1}


def _why_dense(model: nn.Module, skipped: dict[str, str]) -> dict[str, str]:
    of_layers = {
        id(weight): reason for name, reason in skipped.items() for weight in model.get_submodule(name).parameters()
    }
    reasons = {}
    for name, weight in _weights(model).items():
        if not isinstance(weight, SemiStructuredTensor):
            kind = "it" if weight.dim() == 2 else f"it is {weight.dim()}-D, as experts and convolutions are, and"
            reasons[name] = of_layers.get(id(weight), f"{kind} belongs to no nn.Linear or Conv1D")
    return reasons


def _by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return names
