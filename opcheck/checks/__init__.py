"""The checks, in the order in which they run. Each is one file."""

from opcheck.checks import compile, dense, fake, grad, layout, leak, memory, modes, schema, sparse, state

CHECKS = {
    module.CHECK.name: module.CHECK
    for module in (dense, layout, sparse, memory, schema, modes, fake, grad, state, leak, compile)
}
