"""Start, watch and stop Triton, or attach to one that is running."""
