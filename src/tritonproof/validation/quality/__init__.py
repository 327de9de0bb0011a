"""Compute task metrics, and judge the quality of a model whose outputs may rightly differ."""
