"""COO @ dense, with a gradient for the stored entries. The backward of `broken` computes that gradient in sorted order
but pairs it with the caller's indices, so an unsorted matrix gets its gradients at the wrong positions."""

import torch

SOURCE = None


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


def _check(a, b):
    _floats(a, b)
    _require(a.layout == torch.sparse_coo and a.dim() == a.sparse_dim() == 2, "expected a COO matrix")
    _require(
        b.layout == torch.strided and b.dim() == 2 and a.shape[1] == b.shape[0], "expected a matching dense matrix"
    )


def _make(faulty):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            row, col = a._indices()
            terms = a._values().double()[:, None] * b.double()[col]
            return terms.new_zeros(a.shape[0], b.shape[1]).index_add_(0, row, terms).to(b.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            merged, g = a.double().coalesce(), grad.double()
            row, col = indices = merged.indices()
            if faulty and merged._nnz() == a._nnz():
                indices = a._indices()
            values = (g[row] * b.double()[col]).sum(1).to(b.dtype)
            d_b = g.new_zeros(b.shape).index_add_(0, col, merged.values()[:, None] * g[row])
            return torch.sparse_coo_tensor(indices.clone(), values, a.shape, check_invariants=False), d_b.to(b.dtype)

    def mm(a, b):
        _check(a, b)
        return Product.apply(a, b)

    return mm


broken, fixed = _make(True), _make(False)


def reference(a, b):
    _check(a, b)
    _bounded(1e4, a.detach()._values(), b)
    return torch.sparse.mm(a.double(), b.double()).to(b.dtype)


def example():
    return torch.randn(6, 7).triu().to_sparse(), torch.randn(7, 4)


def prove(op):
    def gradient(fn):
        a = torch.sparse_coo_tensor([[1, 0], [1, 0]], [1.0, 2.0], (2, 2), check_invariants=True).requires_grad_()
        return torch.autograd.grad(fn(a, torch.tensor([[1.0], [5.0]])).sum(), a)[0].to_dense()

    torch.testing.assert_close(gradient(op), gradient(reference))
