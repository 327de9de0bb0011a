"""The parts of a validation, as the engine sees them, and the rule that turns results to a verdict.

Nothing here knows Triton, ONNX, torch or a spec. `deployments`, `references` and `formats` hold the
implementations.
"""
