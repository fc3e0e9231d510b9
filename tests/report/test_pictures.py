"""The pictures, held against what torch says of the same tensors."""

import math

import pytest
import torch

from opcheck.case import LAYOUTS, Dense, Layout, Sparse
from opcheck.model.outcome import Mismatch
from opcheck.report import pictures


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (5,), (3, 0), (2, 3), (2, 1, 3, 2), (300, 200)])
def test_a_cell_names_the_element_at_its_address(layout, shape):
    dense = Dense(shape, torch.float32, layout=Layout.named(layout, len(shape)))
    (picture,) = pictures.memory("x", dense)
    built = dense.build()
    span = built.untyped_storage().nbytes() // 4 if dense.numel else 0
    addresses = torch.arange(span).as_strided(shape, built.stride(), built.storage_offset())
    assert len(picture["cells"]) == min(span, pictures.MEMORY_CELLS)
    for address, cell in enumerate(picture["cells"]):
        if cell["style"] == "gap":
            assert not (addresses == address).any()
        else:
            index = tuple(slice(None) if i == "*" else int(i) for i in cell["label"].split(",") if i)
            assert (addresses[index] == address).all()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_input_shows_each_buffer():
    names = {
        torch.sparse_coo: ["indices", "values"],
        torch.sparse_csr: ["crow_indices", "col_indices", "values"],
        torch.sparse_csc: ["ccol_indices", "row_indices", "values"],
    }
    for layout, parts in names.items():
        drawn = pictures.memory("a", Sparse.of(torch.eye(3).to_sparse(layout=layout)))
        assert [picture["title"].partition(":")[0] for picture in drawn] == [f"a.{part}" for part in parts]


def styles(got, expected, bound):
    rows = pictures.difference(Mismatch("output", *map(Dense.of, (got, expected, bound))))["rows"]
    return [[cell["style"] for cell in row] for row in rows], rows


def test_the_map_follows_the_tolerance():
    got, bound = torch.tensor([[1.05, 2.0], [9.0, math.nan]]), torch.tensor([[0.1, 0.1], [math.inf, 0.1]])
    assert styles(got, torch.ones(2, 2), bound)[0] == [["right", "wrong"], ["undecided", "wrong"]]
    assert styles(torch.tensor(True), torch.tensor(False), torch.tensor(0.0))[0] == [["wrong"]]


def test_one_wrong_element_shows_in_a_large_map():
    got, expected = torch.zeros(3, 70, 131), torch.zeros(3, 70, 131)
    got[2, 69, 130] = 5
    grid, rows = styles(got, expected, expected)
    assert len(grid) <= pictures.MAP_ROWS and len(grid[0]) <= pictures.MAP_COLUMNS
    assert sum(row.count("wrong") for row in grid) == 1
    assert rows[-1][-1]["title"].startswith("output[2, 69, 130]: got 5, expected 0 (1 of")
