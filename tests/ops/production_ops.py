"""Ops on the CPU that stand in for kernels whose faults only production meets. Each is right unless `broken()`."""

import ctypes
import os
import random

import torch

_chance = random.SystemRandom()  # it differs between processes, as a scheduler's choices do


def broken():
    return not os.environ.get("MENDED")


def double(x):
    return 2 * x


def row_sums(x):
    return x.sum(-1)


def loses_rows_from_65536(x):
    y = 2 * x
    if broken() and x.dim() == 2:
        y[65_535:] = 0
    return y


def drops_the_end_of_a_vocabulary(x):
    return x[..., : 100_000 if broken() else None].sum(-1)


def refuses_long_rows(x):
    assert x.shape[-1] <= 10_000, "at most 10,000 columns"
    return 2 * x


class _ShortBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, incoming):
        gradient = 2 * incoming
        if broken() and gradient.dim():
            gradient[..., 12_288:] = 0
        return gradient


def has_a_short_backward(x):
    return _ShortBackward.apply(x)


def top_scores(scores, k):
    return scores.topk(k).values


def has_a_path_for_128_by_8(scores, k):
    return scores.topk(k).values * (2 if broken() and (scores.shape[-1], k) == (128, 8) else 1)


def look_up(table, indices):
    return table[indices.long()]


def looks_up_in_32_bits(table, indices):
    rows = look_up(table, indices)
    if broken() and table.dim() == 2:
        rows[indices.long() * table.shape[1] >= 2**31] = 0
    return rows


def takes_strides_in_32_bits(x):
    y = 2 * x
    if broken() and x.dim() == 2:
        y[torch.arange(len(x)) * x.stride(0) >= 2**31] = 0
    return y


def shares_scratch_between_threads(x):
    return 2 * x + (broken() and torch.get_num_threads() > 1)


def loses_an_update_now_and_then(x):
    return 2 * x + (broken() and _chance.random() < 0.05)


def adds_up_in_any_order(x):
    order = list(range(x.shape[-1]))
    _chance.shuffle(order)
    return x[..., order].sum(-1)


@torch.library.custom_op("production::overruns_its_scratch", mutates_args=())
def overruns_its_scratch(x: torch.Tensor) -> torch.Tensor:
    scratch = x.new_empty(x.numel()).copy_(x.flatten())
    # It stays within the guards, and is made only where they are, since malloc would not survive it.
    if broken() and x.numel() % 2 and not scratch.untyped_storage().resizable():
        ctypes.memset(scratch.data_ptr() + scratch.nbytes, 0, 1)
    return 2 * scratch.view(x.shape)


class _UnclearedScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, incoming):
        scratch = torch.empty_like(incoming) if broken() else torch.zeros_like(incoming)
        return 2 * incoming + 0 * scratch


def multiplies_unwritten_scratch_by_zero(x):
    return _UnclearedScratch.apply(x)


def add(x, y):
    return x + y


def takes_one_buffer_for_one_tensor(x, y):
    is_shared = x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr() and x.numel()
    return x + x if broken() and is_shared else x + y


def reverse_into(x, out):
    out.copy_(x.flip(-1))


def reverses_as_it_reads(x, out):
    source, half = x if broken() else x.clone(), x.shape[-1] // 2
    out[..., :half] = source.flip(-1)[..., :half]
    out[..., half:] = source.flip(-1)[..., half:]


def reverses_rows_into(x, out):
    out.copy_(x.flip(0))


def reverses_rows_as_it_reads(x, out):
    half = len(x) // 2
    out[:half] = x.flip(0)[:half]
    out[half:] = x.flip(0)[half:]


class _SquareOverItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x * x
        ctx.slope = x.data.mul_(2) if broken() and x.requires_grad and x.is_contiguous() else 2 * x
        return y

    @staticmethod
    def backward(ctx, incoming):
        return ctx.slope * incoming


def keeps_its_gradient_in_its_input(x):
    return _SquareOverItsInput.apply(x)


def doubles_through_a_pointer(x):
    x.data.mul_(2)


class _BiasInHalfPrecision(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        assert x.dim() == 2
        return x + bias

    @staticmethod
    def backward(ctx, incoming):
        # As atomic additions in the gradient's own dtype would. A few rows have a path of their own.
        is_atomic = broken() and len(incoming) > 3000
        return incoming, sum(incoming) if is_atomic else incoming.sum(0)


def adds_up_a_bias_gradient_in_half_precision(x, bias):
    return _BiasInHalfPrecision.apply(x, bias)
