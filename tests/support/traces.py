"""Trace each tiny model once, for all the tests that export it under other names or settings."""

import pickle

from tritonproof.exporters.methods import traced
from tritonproof.files import fingerprint


def traced_once(workshop, spec, task, tracer, trace):
    """Do what `traced` does. Cutting, quantising and saving the graphs are left to each export."""
    import onnx
    import onnx_ir

    if not task.identity:
        return traced(spec, task, tracer, trace)

    def each(change, graphs):
        is_pair = isinstance(graphs, tuple)
        return tuple(one and change(one) for one in graphs) if is_pair else change(graphs)

    def build(path):
        graphs, method = traced(spec, task, tracer, trace)
        stored = each(lambda graph: onnx_ir.to_proto(graph).SerializeToString(), graphs)
        path.write_bytes(pickle.dumps((stored, method)))

    ports = [repr(getattr(task, side, None)) for side in ("inputs", "outputs")]
    settings = tracer.settings | {"precision": tracer.precision == "fp16"}
    key = fingerprint([task.identity, task.name, ports, settings])
    stored, method = pickle.loads(workshop.once(f"trace-{key}", build).read_bytes())
    return each(lambda graph: onnx_ir.from_proto(onnx.load_from_string(graph)), stored), method
