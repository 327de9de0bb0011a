"""Task metrics, and whether a model whose outputs may differ has kept its quality."""
