"""The checks that need no reference. They can fail a model, and cannot pass one."""
