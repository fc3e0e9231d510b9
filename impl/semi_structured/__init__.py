"""2:4 sparse weights: a tensor subclass that stands in for a dense weight, and the ops and kernels behind it."""

from impl.semi_structured import storage, views  # noqa: F401  (they register handlers and the loader)
from impl.semi_structured.checkpoint import load_model, save_model
from impl.semi_structured.format import prune_2_4
from impl.semi_structured.modules import densify, sparsify
from impl.semi_structured.products import linear
from impl.semi_structured.scaled import scaled_linear
from impl.semi_structured.tensor import SemiStructuredTensor, to_sparse_semi_structured

__all__ = [
    "SemiStructuredTensor",
    "densify",
    "linear",
    "load_model",
    "prune_2_4",
    "save_model",
    "scaled_linear",
    "sparsify",
    "to_sparse_semi_structured",
]
