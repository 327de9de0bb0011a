"""This package is the decode loop. Each exported version has a copy, which runs in Triton.

So it imports only itself, NumPy, ONNX Runtime and tokenizers.
"""
