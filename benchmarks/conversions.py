"""Times `impl.to_sparse_*` beside torch's conversions and a clone, and checks that the results are equal.

Inputs are float16, batch x side x side, and each matrix keeps its own random tenth of the square blocks.
"""

import statistics
import warnings
from functools import partial

import torch
from wall_clock import chosen_device, microseconds, print_header, print_row

import impl

CASES = [  # layout, batch, side, block
    ("bsr", 1, 8192, 32),
    ("bsr", 64, 1024, 16),
    ("bsr", 4096, 128, 16),
    ("bsc", 64, 1024, 16),
    ("csr", 1, 8192, 1),
    ("csr", 64, 1024, 1),
    ("csc", 64, 1024, 1),
    ("bsr", 8, 64, 4),
    ("csr", None, 8192, 1),  # torch has a faster path for a matrix with no batch dimension
]


def make_input(batch: int, side: int, block: int, device: torch.device) -> torch.Tensor:
    blocks = side // block
    kept = torch.rand(batch, blocks**2, device=device).argsort() < blocks**2 // 10
    values = torch.rand(batch, blocks, block, blocks, block, dtype=torch.float16, device=device) + 1
    return (values * kept.view(batch, blocks, 1, blocks, 1)).view(batch, side, side)


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse")
    device = chosen_device(__doc__)
    torch.manual_seed(0)
    print_header("layout", "batch", "side", "block", "clone", "stock", "ours", "ratio")
    rows = []
    for layout, batch, side, block in CASES:
        dense = make_input(batch, side, block, device) if batch else make_input(1, side, block, device)[0]
        arguments = (dense, (block, block)) if layout.startswith("b") else (dense,)
        calls = [partial(getattr(owner, f"to_sparse_{layout}"), *arguments) for owner in (torch.Tensor, impl)]
        torch.testing.assert_close(calls[1](), calls[0](), rtol=0, atol=0)
        clone, stock, ours = (microseconds(call, device) for call in (dense.clone, *calls))
        rows.append((clone, stock, ours, stock / ours))
        print_row(layout, batch or "none", side, block, *rows[-1])
    print_row("geometric mean", "", "", "", *map(statistics.geometric_mean, zip(*rows)))


if __name__ == "__main__":
    main()
