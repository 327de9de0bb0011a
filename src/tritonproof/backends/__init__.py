"""How Triton's PyTorch, OpenVINO and FIL backends load a file and run it, read from their sources.

Each is written once, for the embedded server, for lint and for a run in process. The server gets
copies of those modules, so they import their runtime late, and little else of ours.
"""
