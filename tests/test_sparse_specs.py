"""The specs of bmm and the conversions: they pass, and they find and shrink the faults that they exist for."""

import dataclasses
import math

import pytest
import torch

import impl
from opcheck.engine import Settings, run_spec
from specs import bmm, conversions

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")

SPECS = {"bmm": bmm.bmm, "bmm_bsr": bmm.bmm_bsr} | {
    name: getattr(conversions, name) for name in ("to_sparse_csr", "to_sparse_csc", "to_sparse_bsr", "to_sparse_bsc")
}


def assuming_index_order(strides):
    """A bmm that reads COO indices with the given strides, whatever they really are."""

    def faulty(operand, dense, **options):
        sparse, _ = operand
        if isinstance(sparse, impl.BatchedCOO):
            indices = sparse.indices.as_strided(sparse.indices.shape, strides(sparse.values.numel()))
            limits = torch.tensor(sparse.shape)[:, None]
            sparse = impl.BatchedCOO(indices % limits.clamp(min=1), sparse.values, sparse.shape)  # wrong, but silent
        return impl.bmm(sparse, dense, **options)

    return faulty


def with_first_pattern(dense, by_columns, blocksize):
    """A conversion that gives every matrix the indices of the first."""
    *indices, values = conversions.converted(dense, by_columns, blocksize)
    if dense.numel():
        indices = [part[(0,) * (dense.ndim - 2)].expand_as(part).contiguous() for part in indices]
    return *indices, values


def run(spec, folder, **settings):
    return run_spec(spec, Settings(folder=folder, isolation="none", **settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_spec_passes(name, device, tmp_path):
    result = run(SPECS[name], tmp_path, device=device, seed=0, max_examples=60)
    assert result.ok, [finding.message for finding in result.findings]
    assert all(result.tallies[check].passed >= 10 for check in ("dense", "layout", "fake", "grad"))


@pytest.mark.parametrize(
    ("values", "expected"), [([0.0, -1.0], math.nan), ([2.0, -1.0], math.nan), ([2.0, 1.0], math.inf)]
)
def test_the_reference_multiplies_each_duplicate_by_an_infinity_as_the_op_does(values, expected, device):
    sparse = torch.sparse_coo_tensor([[0, 0]] * 3, values, (1, 1, 1), device=device)
    dense = torch.tensor([[[math.inf, 1.0]]], device=device)
    for function in (impl.bmm, bmm.dense_bmm):
        torch.testing.assert_close(function(sparse, dense).flatten().tolist(), [expected, sum(values)], equal_nan=True)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("strides", [lambda nnz: (nnz, 1), lambda nnz: (1, 3)], ids=["by_rows", "by_entries"])
@pytest.mark.slow
def test_an_assumed_index_order_is_found_and_shrunk(strides, seed, tmp_path):
    faulty = dataclasses.replace(bmm.bmm, op=assuming_index_order(strides))
    finding, *_ = run(faulty, tmp_path, seed=seed, max_examples=100, checks=("dense", "layout")).findings
    sparse, dense = finding.args
    assert sparse._nnz() <= 3
    assert dense.numel() <= 8
    assert sparse._indices().stride() != strides(sparse._nnz())


@pytest.mark.parametrize("name", [name for name in SPECS if name.startswith("to_")])
@pytest.mark.slow
def test_a_shared_pattern_is_found_and_shrunk(name, tmp_path):
    faulty = dataclasses.replace(SPECS[name], op=with_first_pattern)
    finding, *_ = run(faulty, tmp_path, seed=0, max_examples=100, checks=("dense", "layout")).findings
    dense, *_ = finding.args
    assert dense.shape[:-2].numel() == 2
    assert dense.numel() <= 8
