"""Tools that make checkpoints."""
