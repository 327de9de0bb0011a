"""The engine: send inputs to a deployment and to a reference, and let checks compare the answers.

It sees both only through `core`, and so knows no Triton, ONNX, torch or spec. Start reading at
`engine.py`. docs/contributing.md describes the parts, and docs/verdict.md the method.
"""
