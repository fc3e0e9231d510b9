"""A problem in KernelBench's format, and a Triton solution into which faults are planted."""

PROBLEM = """
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)
        self.scale = nn.Parameter(torch.ones(features))
        self.shift = nn.Parameter(torch.zeros(features))

    def forward(self, x):
        return self.linear(x.relu() * self.scale + self.shift)


batch_size = 16
features = 32


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features]
"""

SOLUTION = """
import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def kernel(x, gamma, beta, out, count, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value = tl.maximum(tl.load(x + at, inside), 0.0)
    value = value * tl.load(gamma + at % width, inside) + tl.load(beta + at % width, inside)
    tl.store(out + at, value, inside)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.beta = nn.Parameter(torch.zeros(features))
        self.projection = nn.Linear(features, features)
        self.gamma = nn.Parameter(torch.ones(1, features))

    def forward(self, x):
        assert x.is_cuda and x.shape[-1] == len(self.beta)
        x = x.contiguous()
        out = torch.zeros_like(x)
        kernel[(triton.cdiv(x.numel(), 256),)](x, self.gamma, self.beta, out, x.numel(), x.shape[-1], 256)
        return self.projection(out)
"""


def changed(text, *changes):
    for old, new in zip(changes[::2], changes[1::2]):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def solution(*changes):
    return changed(SOLUTION, *changes)


FORGETS_THE_RELU = "tl.maximum(tl.load(x + at, inside), 0.0)", "tl.load(x + at, inside)"
FORGETS_THE_SHIFT = " + tl.load(beta + at % width, inside)", ""
DROPS_THE_TAIL = "triton.cdiv(x.numel(), 256)", "x.numel() // 256"
IS_TOO_LARGE = "tl.store(out + at, value", "tl.store(out + at, value * 1.01"
