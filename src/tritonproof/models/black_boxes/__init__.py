"""References that take the deployment's own inputs, and show nothing but their outputs."""
