"""Sigmoid routing with a selection bias. `broken` reads the logits' memory as float32 whatever their dtype,
so bf16 logits choose the wrong experts."""

import torch
from torch import Tensor

SOURCE = "flashinfer-ai/flashinfer#2889"


def _kernel(logits, bias, top_k, routed_scale, bug):
    assert logits.dim() == 2 and bias.shape == logits.shape[1:] and logits.dtype in (torch.float32, torch.bfloat16)
    x = logits.contiguous()
    if bug and x.dtype != torch.float32:
        x = torch.cat([x.flatten(), torch.zeros_like(x).flatten()]).view(torch.float32).view(x.shape)
    scores = 1 / (1 + (-x.float()).exp())
    ids = (scores + bias.float()).sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    w = scores.gather(1, ids)
    return (w * (routed_scale / (w.sum(1, keepdim=True) + 1e-20))).bfloat16().contiguous(), ids.int().contiguous()


@torch.library.custom_op("r_dtype_routing_bf16_logits::broken", mutates_args=())
def broken(logits: Tensor, bias: Tensor, top_k: int, routed_scale: float) -> tuple[Tensor, Tensor]:
    return _kernel(logits, bias, top_k, routed_scale, bug=True)


@torch.library.custom_op("r_dtype_routing_bf16_logits::fixed", mutates_args=())
def fixed(logits: Tensor, bias: Tensor, top_k: int, routed_scale: float) -> tuple[Tensor, Tensor]:
    return _kernel(logits, bias, top_k, routed_scale, bug=False)


@broken.register_fake
@fixed.register_fake
def _(logits, bias, top_k, routed_scale):
    return tuple(logits.new_empty(logits.shape[0], top_k, dtype=d) for d in (torch.bfloat16, torch.int32))


def reference(logits, bias, top_k, routed_scale):
    scores = logits.float().sigmoid()
    ids = (scores + bias.float()).topk(top_k).indices
    w = scores.gather(1, ids)
    return (w / (w.sum(-1, keepdim=True) + 1e-20) * routed_scale).bfloat16(), ids.int()


def example():
    return torch.randn(16, 256), torch.randn(256).bfloat16(), 8, 2.5


def prove(op):
    logits, *rest = example()
    torch.testing.assert_close(op(logits.bfloat16(), *rest)[0], reference(logits.bfloat16(), *rest)[0])
