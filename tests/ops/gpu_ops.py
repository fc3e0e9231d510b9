"""Ops whose faults need a GPU, or Triton's interpreter. Each is right unless `broken()`."""

import functools
import os
import time

import torch
import triton
import triton.language as tl


def broken():
    return not os.environ.get("MENDED")


def double(x):
    return 2 * x


def _in_the_backward(function):
    """An op that doubles its input, and whose backward is `function`."""

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, incoming):
            return function(incoming)

    return Doubling


@triton.jit(do_not_specialize=["rows", "width"])
def _double_rows(source, target, rows, width, ROW_AXIS: tl.constexpr, WIDE: tl.constexpr):
    row = tl.program_id(ROW_AXIS)
    start = row.to(tl.int64) * width if WIDE else row * width
    for first in range(0, width, 512):
        columns = first + tl.arange(0, 512)
        tl.store(target + start + columns, 2 * tl.load(source + start + columns, columns < width), columns < width)


def _launch(x, row_axis=0, wide=True, stream=None):
    assert x.dim() == 2
    x = x.contiguous()
    y = torch.empty_like(x)
    if y.numel():
        with torch.cuda.stream(stream):
            _double_rows[(1, len(x)) if row_axis else (len(x),)](x, y, *x.shape, row_axis, wide)
    return y


def has_rows_on_the_second_axis(x):
    return _launch(x, row_axis=int(broken()))


def has_offsets_in_32_bits(x):
    return _launch(x, wide=not broken())


def launches_on_the_default_stream(x):
    return _launch(x, stream=torch.cuda.default_stream() if broken() else None)


def launches_late_on_the_default_stream(x):
    if torch.cuda.current_stream() != torch.cuda.default_stream():
        time.sleep(0.07)  # as on a busy machine
    return launches_on_the_default_stream(x)


_BackwardOnTheDefaultStream = _in_the_backward(launches_on_the_default_stream)


def has_a_backward_on_the_default_stream(x):
    assert x.dim() == 2
    return _BackwardOnTheDefaultStream.apply(x)


@functools.cache
def _helper_stream():
    return torch.cuda.Stream()


def does_not_join_its_helper(x):
    x = x.contiguous()
    _helper_stream().wait_stream(torch.cuda.current_stream())
    y = _launch(x, stream=_helper_stream())
    # On the default stream it is always joined, so that no other check meets the fault by chance.
    if not broken() or torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.current_stream().wait_stream(_helper_stream())
    return y


def keeps_a_copy_from_the_warm_up(x):
    global _last
    if not (broken() and torch.cuda.is_current_stream_capturing()):
        _last = x.detach().clone()
    return _launch(_last)


def reads_a_value_on_the_host(x):
    return 2 * x if x.sum().item() != 12345 else x + x


@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 16})], key=[])
@triton.jit(do_not_specialize=["count"])
def _double_tiles(source, target, count, DROPS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < (count // BLOCK * BLOCK if DROPS and BLOCK == 16 else count)
    tl.store(target + places, 2 * tl.load(source + places, inside), inside)


def has_a_config_that_drops_the_tail(x):
    y = x.new_zeros(x.shape)
    if y.numel():
        _double_tiles[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](x.contiguous(), y, y.numel(), broken())
    return y


_BackwardWithThatConfig = _in_the_backward(has_a_config_that_drops_the_tail)


def has_such_a_config_in_its_backward(x):
    return _BackwardWithThatConfig.apply(x)
