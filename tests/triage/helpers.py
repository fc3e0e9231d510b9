"""Short runs on a small op, for the tests of what they report."""

import torch

import opcheck


def check(op, *args, **options):
    torch.manual_seed(0)
    defaults = {"checks": ["dense"], "max_examples": 10}
    return opcheck.check(op, args or (torch.randn(8, 16),), raise_exception=False, **defaults | options)


def double(x):
    return 2 * x
