"""Ops whose faults show only as training or serving uses them: frozen, reloaded, reseeded, or with tiny gradients."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x * weight + bias

    @staticmethod
    def backward(ctx, incoming):
        x, weight = ctx.saved_tensors
        return incoming * weight, incoming * x, incoming * ctx.needs_input_grad[1]


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.linspace(1, 2, 8)), nn.Parameter(torch.linspace(-1, 0, 8))

    def forward(self, x):
        return x * self.weight + self.bias


class AffineWhoseBiasNeedsItsWeight(Affine):
    def forward(self, x):
        return _Affine.apply(x, self.weight.expand_as(x), self.bias.expand_as(x))


class AffineThatFoldsOnce(Affine):
    folded = None

    def train(self, mode=True):
        self.folded = None
        return super().train(mode)

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return super().forward(x)
        if self.folded is None:
            self.folded = self.weight.clone()
        return x * self.folded + self.bias


class AffineThatFoldsAgain(AffineThatFoldsOnce):
    def _load_from_state_dict(self, *args, **kwargs):
        self.folded = None
        super()._load_from_state_dict(*args, **kwargs)


class _Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return 3 * x

    @staticmethod
    def backward(ctx, incoming):
        return 3 * incoming.to(ctx.dtype).to(incoming.dtype), None


def triple(x):
    return 3 * x


def triple_with_a_float16_backward(x):
    return _Triple.apply(x, torch.float16)


def triple_with_a_float16_backward_under_autocast(x):
    return _Triple.apply(x, torch.float16 if torch.is_autocast_enabled("cpu") else x.dtype)


def triple_with_a_bfloat16_backward(x):
    return _Triple.apply(x, torch.bfloat16)


def _uniform(shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def noisy(x, seed):
    return x + _uniform(x.shape, seed)


def noisy_otherwise(x, seed):
    return x + 1 - _uniform(x.shape, seed)


def noisy_but_unseeded_at_zero(x, seed):
    return noisy_otherwise(x, seed or int(torch.randint(2**30, ())))


def drawn_from(x, generator):
    return x + torch.rand(x.shape, generator=generator).to(x.dtype)


def drawn_from_another_in_half(x, generator):
    return drawn_from(x, generator if x.itemsize > 2 else None)


def dropout(x):
    return F.dropout(x, 0.5)


_calls = itertools.count()


def dropout_with_its_own_counter(x):
    return x * 2 * (_uniform(x.shape, next(_calls)) < 0.5)


class _DropoutWithOneSeed(torch.autograd.Function):
    seed = 0

    @staticmethod
    def forward(ctx, x):
        _DropoutWithOneSeed.seed = int(torch.randint(2**30, ()))
        return x * 2 * (_uniform(x.shape, _DropoutWithOneSeed.seed) < 0.5)

    @staticmethod
    def backward(ctx, incoming):
        return incoming * 2 * (_uniform(incoming.shape, _DropoutWithOneSeed.seed) < 0.5)


def dropout_whose_backward_takes_the_latest_seed(x):
    return _DropoutWithOneSeed.apply(x)
