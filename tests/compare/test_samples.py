import pytest
import torch

from opcheck.compare.samples import sample_difference


def differ(got, expected, slack=0.0):
    return sample_difference(got.double(), expected.double(), torch.full(got.shape[1:], slack).double(), str)


@pytest.mark.parametrize("seed", range(10))
def test_one_distribution_never_differs_from_itself(seed):
    torch.manual_seed(seed)
    for draw in (lambda: torch.randn(256, 1) + torch.randn(256, 40), lambda: torch.rand(256, 40).pow(4).mul(5).floor()):
        assert not differ(draw(), draw())


def test_values_that_round_otherwise_are_the_same_values():
    torch.manual_seed(0)
    got, expected = ((torch.rand(256, 40) < 0.5) * scale for scale in (1.001, 1.0))
    assert differ(got, expected) and not differ(got, expected, slack=0.002)


def test_another_spread_about_the_same_mean():
    torch.manual_seed(0)
    assert differ(1.1 * torch.randn(512, 200), torch.randn(512, 200))


def test_a_tail_of_many_rare_values_that_is_cut_off():
    torch.manual_seed(0)
    tokens = torch.randperm(250)
    assert "never takes" in differ(tokens[torch.randint(170, (1024, 16))], tokens[torch.randint(250, (1024, 16))])
