"""Ways in that check many ops: each makes specs or cases, and hands them to the engine."""
