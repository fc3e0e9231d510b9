"""A linear kernel registered as a custom op. `broken` has no fake, so it cannot be captured in a graph."""

import torch

SOURCE = "pytorch/pytorch#114477"
COMPILE = True


def _make(name):
    @torch.library.custom_op(f"seed_missing_fake::{name}", mutates_args=())
    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.mm(x, weight.t())

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x

    linear.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return linear


broken = _make("broken")
fixed = _make("fixed")
fixed.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))


def reference(x, weight):
    return torch.mm(x, weight.t())


def example():
    return torch.randn(8, 16), torch.randn(16, 16)


def prove(op):
    args = example()
    compiled = torch.compile(lambda x, weight: op(x, weight), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*args), reference(*args))
