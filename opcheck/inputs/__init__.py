"""Drawing the calls of a spec, and editing them."""
