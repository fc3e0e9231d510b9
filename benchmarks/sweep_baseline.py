"""What plain re-layout exposes without opcheck, among the entries in which a sweep found nothing.

    python benchmarks/sweep_baseline.py REPORT.json [SAMPLES_FOR_EACH_ENTRY]

Each line is a difference to read: either the sweep missed it, or it is by design and the sweep says so.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only


def reordered(t, order):
    return t.permute(order).contiguous().permute([order.index(dim) for dim in range(t.dim())])


def stepped(t, dims):
    buffer = t.new_zeros([size * (2 if dim in dims else 1) for dim, size in enumerate(t.shape)])
    return buffer[tuple(slice(None, None, 2 if dim in dims else 1) for dim in range(t.dim()))].copy_(t)


COPIES = {
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t.clone(),
    "reversed": lambda t: reordered(t, [*reversed(range(t.dim()))]),
    "channels-last": lambda t: reordered(t, [0, *range(2, t.dim()), 1]) if t.dim() > 2 else t.clone(),
    "stepped": lambda t: stepped(t, [t.dim() - 1]),
    "stepped rows": lambda t: stepped(t, [0]),
    "offset": lambda t: t.new_zeros(t.numel() + 1)[1:].view(t.shape).copy_(t),
}


def metadata(tree):
    tensors = [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.layout == torch.strided]
    return [(t.shape, t.dtype, [s for s, n in zip(t.stride(), t.shape) if n > 1 and t.numel()]) for t in tensors]


def difference(op, arguments, copy):
    def call(convert):
        args, kwargs = tree_map_only(torch.Tensor, lambda t: convert(t) if t.layout == torch.strided else t, arguments)
        return op(*args, **kwargs)

    try:
        expected = call(lambda t: t.clone(memory_format=torch.contiguous_format))
    except Exception:
        return None
    try:
        got = call(copy)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:110]}"
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: mode.from_tensor(copy(t) if t.layout == torch.strided else t), arguments
    )
    try:
        with mode:
            fake = op(*args, **kwargs)
    except Exception:
        return None
    return None if metadata(fake) == metadata(got) else f"fake {metadata(fake)}, real {metadata(got)}"[:200]


def main() -> None:
    warnings.simplefilter("ignore")
    faulty = {finding["op"] for finding in json.loads(Path(sys.argv[1]).read_text())["findings"]}
    limit = int(sys.argv[2]) if len(sys.argv) > 2 else sys.maxsize
    for info in op_db:
        if info.full_name in faulty or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        samples = list(info.sample_inputs("cpu", torch.float32))
        differences = (
            f"{name}: {found}"
            for sample in samples[:: -(-len(samples) // limit) or 1]
            for name, copy in COPIES.items()
            if (found := difference(info.op, ((sample.input, *sample.args), sample.kwargs), copy))
        )
        if first := next(differences, None):
            print(f"{info.full_name}: {first}", flush=True)


if __name__ == "__main__":
    main()
