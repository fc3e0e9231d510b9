"""Block-sparse (BSR) products: `cpu` in torch's own ops, and `cuda` on the kernels that `plan` chooses."""
