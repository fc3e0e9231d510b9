"""Every built-in spec as the plugin's items, on the CPU and on the GPU where there is one."""

from dataclasses import replace

import pytest

from opcheck.source.targets import built_in, load

pytestmark = pytest.mark.opcheck(max_examples=40)

# Checks that have nothing to look at are left out, so that any skip is news. No spec returns a native sparse tensor,
# and none has a Triton kernel.
WITHOUT_GRADIENTS = ("copies_", "int8_", "kernels_", "layer_float8")

for _name in built_in():
    (_spec,) = load(_name)
    _idle = ["sparse", "config", *(["grad"] if _name.startswith(WITHOUT_GRADIENTS) else [])]
    globals()[_name] = replace(_spec, skip=(*_spec.skip, *_idle))
