"""A module that pools an image and projects it to class scores. `broken` removes the pooled dimensions with a bare
squeeze(), which also removes a batch of one."""

import torch
import torch.nn.functional as F

SOURCE = None
CHANNELS = 6


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


class _Head(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randn(4, CHANNELS, generator=generator))
        self.bias = torch.nn.Parameter(torch.randn(4, generator=generator))
        self.pool = pool

    def forward(self, image):
        _floats(image)
        _require(image.dim() == 4 and image.shape[1] == CHANNELS, f"expected (batch, {CHANNELS}, height, width)")
        _require(image.shape[2] > 0 and image.shape[3] > 0, "empty image")
        return F.linear(self.pool(image.double()), self.weight.double(), self.bias.double()).to(image.dtype)


def _mean(image):
    _bounded(1e6, image)
    return image.mean((2, 3))


broken = _Head(lambda image: image.mean(3, keepdim=True).mean(2, keepdim=True).squeeze())
fixed = _Head(lambda image: image.mean(3, keepdim=True).mean(2, keepdim=True).squeeze((2, 3)))
reference = _Head(_mean)


def example():
    return (torch.randn(3, CHANNELS, 5, 7),)


def prove(op):
    image = torch.ones(1, CHANNELS, 2, 2)
    torch.testing.assert_close(op(image), reference(image))
