"""Read and change a plain Triton model repository that many processes can share.

docs/reference/repository.md describes the layout, and the steps that make publishing safe.
"""
