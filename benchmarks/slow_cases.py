"""The time to a verdict where calls are slow, many or long.

python benchmarks/slow_cases.py [NAME...]
"""

import os
import sys
import tempfile
import time

import torch

import opcheck


def many_tensors():
    tensors = [torch.randn(8 + index % 5, 16) for index in range(200)]
    return lambda xs: torch._foreach_mul(xs, 2), (tensors,), lambda xs: [2 * x for x in xs]


def a_second_a_call():
    def op(x):
        end = time.process_time() + 1
        while time.process_time() < end:
            pass
        return x.softmax(-1)

    return op, (torch.randn(8, 64),), lambda x: x.log_softmax(-1).exp()


def a_long_sum_that_fails():
    def op(x):
        return x[..., :-32].sum(-1) if x.shape[-1] > 16_384 else x.sum(-1)

    return op, (torch.randn(4, 32_768),), lambda x: x.sum(-1)


CASES = {case.__name__: case for case in (many_tensors, a_second_a_call, a_long_sum_that_fails)}

if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        op, args, reference = CASES[name]()
        start = time.perf_counter()
        report = opcheck.check(op, args, reference=reference, raise_exception=False)
        print(f"{name:24}{time.perf_counter() - start:6.1f} s  {str(report).splitlines()[-1]}", flush=True)
