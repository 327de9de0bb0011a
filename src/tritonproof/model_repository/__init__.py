"""A plain Triton model repository that many processes can share. See docs/repository.md."""
