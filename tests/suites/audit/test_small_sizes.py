"""The smaller sizes at which a problem is searched."""

from pathlib import Path

import pytest

from opcheck.suites.audit.draws import SMALL_ENOUGH, Draw, drawn_inputs, small_sizes
from opcheck.suites.audit.files import Pair
from opcheck.suites.audit.models import AS_BUILT, forward, problem_model

PRODUCT = """
import torch
M, K, N = 2048, 8192, 4096
class Model(torch.nn.Module):
    def forward(self, a, b): return a @ b
def get_init_inputs(): return []
def get_inputs(): return [torch.rand(M, K), torch.rand(K, N)]
"""
UPSAMPLING = """
import torch
batch, height, width = 16, 32, 48
Model = torch.nn.Upsample
def get_init_inputs(): return [None, 8]
def get_inputs(): return [torch.rand(batch, 2, height, width)]
"""


def pair_with(problem):
    (path := Path("problem.py").resolve()).write_text(problem)
    return Pair(str(path), str(path))


@pytest.mark.parametrize("problem", [PRODUCT, UPSAMPLING], ids=["product", "upsampling"])
def test_a_result_that_is_larger_than_the_inputs_is_made_small_too(problem):
    pair = pair_with(problem)
    result = forward(problem_model(pair, "cpu", AS_BUILT), drawn_inputs(pair, "cpu", Draw(small=True)))
    assert 0 < result.numel() <= SMALL_ENOUGH


def test_a_small_problem_keeps_its_sizes():
    assert small_sizes(pair_with(PRODUCT.replace("2048, 8192, 4096", "32, 64, 48"))) == {}
