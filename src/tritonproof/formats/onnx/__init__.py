"""ONNX files: one graph, the chain of a pipeline, or the graphs of a decoder."""
