"""The decode loop. A copy of this package goes into each exported version, and runs in Triton.

So it imports only itself, NumPy, ONNX Runtime and tokenizers.
"""
