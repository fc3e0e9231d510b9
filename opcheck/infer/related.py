"""Integer arguments that follow from others, as the longest sequence does from the offsets of all."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from opcheck.case import Call, Dense
from opcheck.domain import Computed
from opcheck.infer import structure
from opcheck.infer.draft import Draft
from opcheck.relations import lengths_of, longest, longest_step, same_values, starts_of


def infer_related(draft: Draft, is_handled: Callable[[Call], bool]) -> None:
    """`is_handled` says whether the op does as well on a call as on the example."""
    related = _Related(draft, is_handled)
    related.find_tensors()
    related.find_maxima()


class _Related:
    def __init__(self, draft: Draft, is_handled: Callable[[Call], bool]) -> None:
        self.call, self.computed, self.is_handled = draft.example.call, draft.computed, is_handled
        self.vectors = {
            name: tensor.tensor()
            for name, tensor in self.call.tensors.items()
            if isinstance(tensor, Dense) and tensor.dtype in (torch.int32, torch.int64)
            if len(tensor.shape) == 1 and name not in draft.prober.mutated and tensor.tensor().any()
        }
        self.offsets = [
            name
            for name, values in self.vectors.items()
            if any(each.name == "offsets" for each in structure.integer_patterns(values, draft.example.sizes))
        ]

    def find_tensors(self) -> None:
        for source, name in itertools.permutations(self.vectors, 2):
            is_source = any(name in each.of for each in self.computed.values())
            if name in self.computed or source in self.computed or is_source:
                continue
            if source in self.offsets and self._gives(lengths_of, source, name):
                self.computed[name] = Computed(lengths_of, source)
            elif len(self.vectors[name]) > 1 and self._gives(starts_of, source, name):
                self.computed[name] = Computed(starts_of, source)
            elif len(self.vectors[name]) > 1 and self._gives(same_values, source, name) and not self._may_differ(name):
                self.computed[name] = Computed(same_values, source)

    def _gives(self, function: Callable[[torch.Tensor], torch.Tensor], source: str, name: str) -> bool:
        values = function(self.vectors[source])
        return values.dtype == self.vectors[name].dtype and torch.equal(values, self.vectors[name])

    def _may_differ(self, name: str) -> bool:
        """From a tensor that it equals. Offsets get the same lengths in reverse, so that the longest stays."""
        values = self.vectors[name]
        other = values[-1] - values.flip(0) if name in self.offsets else values.flip(0)
        return not torch.equal(other, values) and self.is_handled(self.call.with_inputs({name: Dense.of(other)}))

    def find_maxima(self) -> None:
        """Equal maxima go to the offsets in their order, as those of queries and of keys do."""
        dimensions = {size for tensor in self.call.tensors.values() for size in tensor.shape}
        sources = [name for name in dict.fromkeys([*self.offsets, *self.vectors]) if name not in self.computed]
        for name, value in self.call.inputs.items():
            if type(value) is not int or value < 2:
                continue
            for source in sources:
                function = longest_step if source in self.offsets else longest
                # The largest index often equals a size by chance.
                if function(self.vectors[source]) == value and (source in self.offsets or value not in dimensions):
                    self.computed[name] = Computed(function, source)
                    sources.append(sources.pop(sources.index(source)))
                    break
