from opcheck import Size, Spec, Tensor
from opcheck.engine.draws import Refusals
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
