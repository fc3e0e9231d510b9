"""A small stack of layers, and other code for its modules."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.act = nn.GELU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(width, 1e-6), Mlp(width)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    scale = 1.0

    def __init__(self, depth=3, width=32):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))

    def forward(self, tokens):
        x = self.embedding(tokens) * self.scale
        for layer in self.layers:
            x = layer(x)
        return x


def reference(depth=3):
    torch.manual_seed(0)
    return Model(depth).bfloat16().eval()


def tokens():
    return torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(0))


def replaced(model, **classes):
    """A copy in which the modules whose names end so have other classes. `__` stands for a dot."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        for ending, kind in classes.items():
            if name.endswith(ending.replace("__", ".")):
                module.__class__ = kind
    return model


class Norm(nn.RMSNorm):
    def forward(self, x):
        return (F.rms_norm(x.float(), x.shape[-1:], eps=self.eps) * self.weight.float()).to(x.dtype)


class NormOffByAPercent(Norm):
    def forward(self, x):
        return (1.01 * super().forward(x.float())).to(x.dtype)


class NormWithAWrongBackward(Norm):
    def forward(self, x):
        scale = (x.detach().float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (x * scale * self.weight).to(x.dtype)


class NormInItsInput(Norm):
    def forward(self, x):
        output = super().forward(x.clone())
        x.data.copy_(output)
        return output


class NormOfWholeTiles(Norm):
    def forward(self, x):
        return super().forward(x) * (1 if x.shape[-2] % 8 == 0 else 2)


class QuickGelu(nn.GELU):
    def forward(self, x):
        return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


class HalvedGelu(nn.GELU):
    def forward(self, x):
        return super().forward(x) / 2


class MlpThatMakesUpForIt(Mlp):
    def forward(self, x):
        return self.down(2 * self.act(self.gate(x)) * self.up(x))


class FusedMlp(Mlp):
    def forward(self, x):
        gate, up = F.linear(x, torch.cat([self.gate.weight, self.up.weight])).float().chunk(2, -1)
        return self.down((F.gelu(gate) * up).to(x.dtype))


class ModelWithAnotherScale(Model):
    scale = 1.25


def tanh_for_gelu(graph, inputs):
    """A compiler back end with a wrong rewrite."""
    for node in graph.graph.nodes:
        if node.target is F.gelu:
            node.target, node.kwargs = torch.tanh, {}
    graph.recompile()
    return graph.forward
