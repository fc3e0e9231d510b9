"""Ten public kernels for run.py, each asked whether a row gets the same bits in any batch."""

import functools

import real_kernels
import round_2
import torch.nn.functional as F
import varied_kernels
from real_kernels import Kernel, hidden, randn, rms_norm


def torch_rms_norm(x, w, eps):
    return F.rms_norm(x, w.shape, w, eps)


def linear(x, w):
    return (x.float() @ w.float().T).to(x.dtype)


def with_batch_axes(kernel, names):
    return *kernel(), {"batch_invariant": dict.fromkeys(names, 0), "checks": ["invariance"], "max_examples": 4}


KNOWN = real_kernels.KERNELS | varied_kernels.KERNELS | round_2.KERNELS
KNOWN["torch_rms_norm"] = Kernel(torch_rms_norm, lambda: (hidden(), randn(512), 1e-6), rms_norm)
KNOWN["torch_linear"] = Kernel(F.linear, lambda: (randn(16, 4096), randn(1024, 4096)), linear)

BATCHED_ARGUMENTS = {
    "liger_rms_norm": ["X"],
    "liger_layer_norm": ["X"],
    "conch_rms_norm": ["x"],
    "mamba_gated_rms_norm": ["x", "z"],
    "torch_rms_norm": ["x"],
    "torch_linear": ["x"],
    "fla_addmm": ["a"],
    "torch_sdpa": ["q", "k", "v"],
    "fla_parallel_attn": ["q", "k", "v"],
    "sage_attention": ["q", "k", "v"],
}
KERNELS = {name: functools.partial(with_batch_axes, KNOWN[name], names) for name, names in BATCHED_ARGUMENTS.items()}
