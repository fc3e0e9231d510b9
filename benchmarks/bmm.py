"""Times `impl.bmm` on float32 COO batches beside its peers, by the wall clock, and checks that they agree.

Both operands are batch x side x side, and `nnz` entries are drawn for the whole batch, with repeats. The strongest
peer is one block-diagonal CSR matrix, built beforehand, times the stacked dense operand. "Stock" is `torch.bmm`.
"""

import sys
import warnings
from functools import partial
from statistics import geometric_mean

import torch
from gpu_clock import meets
from wall_clock import chosen_device, microseconds, print_header, print_row

import impl

CASES = {  # batch, side, nnz
    "the main cases": [
        (10, 100, 1_000),
        (10, 1000, 100_000),
        (100, 100, 100_000),
        (100, 1000, 100_000),
        (1000, 10, 10_000),
        (1000, 100, 100_000),
        (10000, 100, 100_000),
        (64, 1024, 3_000_000),
        (256, 256, 1_000_000),
    ],
    "other shapes": [
        (1, 4096, 400_000),
        (4, 2048, 500_000),
        (32, 500, 80_000),
        (48, 777, 900_000),
        (2000, 64, 2_000_000),
    ],
}
MEAN_TARGET, WORST_TARGET = 1.5, 1.0


def operands(batch: int, side: int, nnz: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (batch, side, side)
    indices = torch.stack([torch.randint(size, (nnz,), device=device) for size in shape])
    return torch.sparse_coo_tensor(indices, torch.randn(nnz, device=device), shape), torch.randn(shape, device=device)


def block_diagonal(sparse: torch.Tensor) -> torch.Tensor:
    (batch, rows, depth), (matrix, row, column) = sparse.shape, sparse.indices()
    indices = torch.stack((matrix * rows + row, matrix * depth + column))
    return torch.sparse_coo_tensor(indices, sparse.values(), (batch * rows, batch * depth)).coalesce().to_sparse_csr()


def compare(batch: int, side: int, nnz: int, device: torch.device) -> dict[str, float]:
    uncoalesced, dense = operands(batch, side, nnz, device)
    sparse = uncoalesced.coalesce()
    calls = {
        "stock": partial(torch.bmm, sparse, dense),
        "block-diagonal": partial(torch.mm, block_diagonal(sparse), dense.flatten(0, 1)),
        "impl": partial(impl.bmm, sparse, dense),
        "impl, uncoalesced": partial(impl.bmm, uncoalesced, dense),
    }
    expected = calls["stock"]()
    for call in calls.values():
        torch.testing.assert_close(call().view_as(expected), expected, rtol=1e-4, atol=1e-4)
    times = {name: microseconds(call, device) for name, call in calls.items()}
    print_row(batch, side, nnz, *times.values(), f"{times['block-diagonal'] / times['impl']:.2f}x")
    return times


def main() -> int:
    warnings.filterwarnings("ignore", "Sparse")
    device = chosen_device(__doc__)
    torch.manual_seed(0)
    print_header("batch", "side", "nnz", "stock", "block-diagonal", "impl", "impl, uncoalesced", "over block-diagonal")
    groups = {label: [compare(*case, device) for case in cases] for label, cases in CASES.items()}
    verdicts = []
    for label, cases in groups.items():
        ratios = [times["block-diagonal"] / times["impl"] for times in cases]
        print(f"{label}, over stock: {geometric_mean(times['stock'] / times['impl'] for times in cases):.1f}x")
        verdicts.append(meets(f"{label}, over block-diagonal", geometric_mean(ratios), MEAN_TARGET))
        verdicts.append(meets(f"{label}, the worst", min(ratios), WORST_TARGET))
    return 0 if all(verdicts) or device.type != "cuda" else 1  # the targets are for a GPU


if __name__ == "__main__":
    sys.exit(main())
