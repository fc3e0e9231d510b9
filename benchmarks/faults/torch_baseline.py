"""What a careful author runs today, on one fault case: python benchmarks/faults/torch_baseline.py FILE

It prints whether the fault is caught. A case may crash the process, so each needs one of its own.
"""

import importlib
import sys
from pathlib import Path

import torch


def passes_torch(op, args, reference, compile):
    """Reference values and gradients, torch.library.opcheck and torch.compile, each on the one example."""

    def same(got, want):
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4, equal_nan=True, check_layout=False)

    def fresh(grad=False):
        return [
            a.clone().requires_grad_(grad and a.is_floating_point()) if isinstance(a, torch.Tensor) else a for a in args
        ]

    def gradients(fn):
        inputs = fresh(grad=True)
        out = torch.utils._pytree.tree_leaves(fn(*inputs))[0]
        leaves = [a for a in inputs if getattr(a, "requires_grad", False)]
        return torch.autograd.grad(out.square().sum(), leaves, allow_unused=True, materialize_grads=True)

    dense = all(a.layout == torch.strided for a in args if isinstance(a, torch.Tensor))
    try:
        same(op(*fresh()), reference(*fresh()))
        if dense:  # torch's own tools refuse sparse inputs, even to a correct op
            try:
                both = gradients(op), gradients(reference)
            except (RuntimeError, ValueError, AttributeError):  # no backward, or nothing to differentiate
                both = None
            if both:
                same(*both)
            if isinstance(op, (torch._library.custom_ops.CustomOpDef, torch._ops.OpOverload)):
                torch.library.opcheck(op, tuple(fresh(grad=bool(both))))
            if compile and (isinstance(out := op(*fresh()), tuple) or out is None or out.layout == torch.strided):
                same(torch.compile(lambda *a: op(*a), fullgraph=True)(*fresh()), out)
    except Exception:
        return False
    return True


if __name__ == "__main__":
    path = Path(sys.argv[1])
    sys.path.insert(0, str(path.parent))
    case = importlib.import_module(path.stem)
    torch.manual_seed(0)
    print("missed" if passes_torch(case.broken, case.example(), case.reference, compile=True) else "caught")
