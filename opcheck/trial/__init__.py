"""One call under test: running the op and the reference on it, and comparing their results and gradients."""
