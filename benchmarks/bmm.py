"""Times `impl.bmm` beside `torch.bmm` on float32 COO batches, and checks that they agree.

Both operands are batch x side x side. `nnz` entries are drawn for the whole batch, with repeats.
"""

import statistics
import warnings
from functools import partial

import torch
from wall_clock import chosen_device, microseconds, print_header, print_row

import impl

CASES = {  # (batch, side): nnz
    (10, 10): (100, 1_000),
    (10, 100): (100, 1_000, 10_000, 100_000),
    (10, 1000): (10_000, 100_000),
    (100, 10): (1_000, 10_000),
    (100, 100): (1_000, 10_000, 100_000),
    (100, 1000): (100_000,),
    (1000, 10): (10_000, 100_000),
    (1000, 100): (10_000, 100_000),
    (10000, 10): (100_000,),
    (10000, 100): (100_000,),
}


def operands(batch: int, side: int, nnz: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (batch, side, side)
    indices = torch.stack([torch.randint(size, (nnz,), device=device) for size in shape])
    return torch.sparse_coo_tensor(indices, torch.randn(nnz, device=device), shape), torch.randn(shape, device=device)


def compare(sparse: torch.Tensor, dense: torch.Tensor) -> tuple[float, float, float]:
    """Stock's time, ours, and their ratio."""
    torch.testing.assert_close(impl.bmm(sparse, dense), torch.bmm(sparse, dense), rtol=1e-4, atol=1e-4)
    stock, ours = (microseconds(partial(bmm, sparse, dense), dense.device) for bmm in (torch.bmm, impl.bmm))
    return stock, ours, stock / ours


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse")
    device = chosen_device(__doc__)
    torch.manual_seed(0)
    print_header("batch", "side", "nnz", "coalesced: stock", "ours", "ratio", "uncoalesced: stock", "ours", "ratio")
    rows = []
    for (batch, side), counts in CASES.items():
        for nnz in counts:
            sparse, dense = operands(batch, side, nnz, device)
            rows.append(compare(sparse.coalesce(), dense) + compare(sparse, dense))
            print_row(batch, side, nnz, *rows[-1])
    print_row("geometric mean", "", "", *map(statistics.geometric_mean, zip(*rows)))
    sparse, dense = operands(10, 1000, 100_000, device)
    print_row("10, transposed dense", 1000, 100_000, *compare(sparse.coalesce(), dense.mT), *compare(sparse, dense.mT))


if __name__ == "__main__":
    main()
