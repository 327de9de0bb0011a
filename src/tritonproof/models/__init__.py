"""Find and load checkpoints, plain torch modules, and their pooling steps."""
