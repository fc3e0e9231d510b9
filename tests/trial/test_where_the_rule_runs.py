import pytest
import torch

from opcheck import Size, Spec, Tensor
from opcheck.inputs.simplest import simplest_call
from opcheck.trial.trial import Trial


def devices_tried(shape, cpu_raises=False, **options):
    spec = Spec(torch.abs, torch.abs, args={"x": Tensor(Size("m"), Size("n"))}, **options)
    tried = []

    def evaluate(device, transform, steps):
        tried.append(device)
        if cpu_raises and device == "cpu":
            raise RuntimeError("Expected all tensors to be on the same device")

    Trial(spec, simplest_call(spec, dict(zip("mn", shape))), "cuda").where_quickest(evaluate)(None, None)
    return tried


@pytest.mark.parametrize(("shape", "device"), [((32, 512), "cpu"), ((512, 512), "cuda"), ((8192, 2), "cuda")])
def test_only_small_calls_leave_the_gpu(shape, device):
    assert devices_tried(shape, reference_runs_on_cpu=True) == [device]


def test_a_reference_that_is_not_known_to_run_on_the_cpu_is_never_sent_there():
    assert devices_tried((4, 4)) == ["cuda"]


def test_one_that_fails_there_on_some_call_is_run_on_the_gpu():
    assert devices_tried((4, 4), cpu_raises=True, reference_runs_on_cpu=True) == ["cpu", "cuda"]
