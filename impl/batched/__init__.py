"""Batched sparse x dense products.

`product.bmm` takes an operand apart (`operands`) and calls the plain-tensor operators of `ops`, which check their
arguments (`validation`) and run on `cpu`, or on `cuda` by a `plan`. `blocks` has the same for BSR.
"""

from impl.batched.operands import BatchedBSR, BatchedCOO, BatchedCSR, traceable
from impl.batched.product import bmm

__all__ = ["BatchedBSR", "BatchedCOO", "BatchedCSR", "bmm", "traceable"]
