import itertools

import torch

import opcheck
from opcheck import Size, Spec, Tensor
from opcheck.engine.draws import Refusals
from opcheck.inputs.corners import corners
from opcheck.inputs.simplest import simplest_call

SPEC = Spec(sum, args={"x": Tensor(Size("length")), "kernel": Tensor(Size("width"))})


def call(length, width):
    return simplest_call(SPEC, {"length": length, "width": width})


def test_what_the_reference_always_refuses_is_no_longer_drawn():
    refusals = Refusals(SPEC)
    for length, width in ((9, 4), (5, 5), (12, 9)):
        refusals.add(call(length, width), is_taken=True)
    for width in range(8, 8 + Refusals.OFTEN):
        assert not refusals.rule_out(call(4, 9))
        refusals.add(call(5, width), is_taken=False)
    assert refusals.rule_out(call(100, 200)) and not refusals.rule_out(call(200, 100))


def test_packed_sequences_of_one_length_are_among_the_corners():
    count, total = opcheck.Size("count", min=1), opcheck.Size("total")
    offsets = opcheck.Tensor(count + 1, dtype=torch.int32, pattern="offsets", low=0, high=total)
    spec = opcheck.Spec(lambda x, offsets: x, args={"x": opcheck.Tensor(total), "offsets": offsets})
    drawn = [call.tensors["offsets"].tensor().tolist() for call in itertools.islice(corners(spec, 0), 30)]
    assert [0, 1, 2, 3] in drawn and [0, 3, 6, 9] in drawn
