"""A pass has compared what it says."""

import collections
import types

import pytest
import torch

from tests.triage.helpers import check, double

WRAPPERS = {
    "array": lambda t: t.detach().double().numpy(),
    "mapping": lambda t: collections.UserDict(y=t),
    "object": lambda t: types.SimpleNamespace(y=t),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_result_inside_something_else_is_compared(name):
    wrap = WRAPPERS[name]
    (finding,) = check(lambda x: (x + 1, wrap(3 * x)), reference=lambda x: (x + 1, wrap(2 * x))).findings
    assert "output[1]" in finding.message


def test_a_result_that_cannot_be_compared_is_named():
    report = check(lambda x: (x + 1, "fast"), reference=lambda x: (x + 1, "slow"))
    assert report.ok and "output[1] (a str)" in report.runs[0].left_out


def test_results_in_a_dict_are_paired_by_key():
    def op(x):
        return {"b": 2 * x, "a": x + 1}

    assert check(op, reference=lambda x: {"a": x + 1, "b": 2 * x}, checks=["dense", "grad"]).ok


@pytest.mark.slow
def test_a_dtensor_is_compared_by_its_full_tensor(python, project):
    (project / "program.py").write_text(
        "import opcheck, torch, torch.distributed as dist\n"
        "from torch.distributed.tensor import DTensor, Replicate, init_device_mesh\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "mesh = init_device_mesh('cpu', (1,))\n"
        "for factor in (2, 3):\n"
        "    op = lambda x: DTensor.from_local(factor * x, mesh, [Replicate()])\n"
        "    options = dict(reference=lambda x: 2 * x, max_examples=8, raise_exception=False, name=str(factor))\n"
        "    print(opcheck.check(op, (torch.randn(4, 6),), **options).ok)\n"
    )
    done = python("program.py")
    assert done.stdout.split() == ["True", "False"], done.stderr


def test_a_random_op_is_held_to_a_reference_that_is_not():
    (finding,) = check(lambda x: 3 * x + 1e-7 * torch.randn_like(x), reference=double).findings
    assert finding.kind == "random"
    assert check(lambda x: 2 * x + 0 * torch.randn_like(x), reference=double).ok


def test_a_random_op_of_another_shape_is_a_finding():
    assert check(lambda x: torch.rand_like(x)[..., :1], reference=torch.rand_like).findings[0].kind == "shape"


TRIPLE = torch.library.custom_op("true::triple", lambda x: 3 * x, mutates_args=(), schema="(Tensor x) -> Tensor")


@pytest.mark.parametrize(
    ("op", "reference", "is_own"),
    [
        (TRIPLE, lambda x: torch.ops.true.triple(x), True),
        (double, lambda x: double(x), True),
        (double, double, True),
        (double, lambda x: double(x.double()).to(x.dtype), False),
    ],
)
def test_an_op_that_is_its_own_reference_is_named_so(op, reference, is_own):
    assert any("reference calls the op" in note for note in check(op, reference=reference).runs[0].notes) == is_own


def test_a_result_whose_shape_follows_the_dtype_is_still_judged():
    def as_bytes(x):
        return x.contiguous().view(torch.uint8)

    assert check(lambda x: as_bytes(x).flip(-1), reference=as_bytes, scope="example").findings
