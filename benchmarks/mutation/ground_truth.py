"""Decide whether a mutant is wrong, with ONNX Runtime and torch alone.

The unit is the honest distance: the largest gap between the unmutated file and torch anywhere in
the sample. A mutant is wrong if it is several such units from the unmutated file on some input.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

# At 3 units from the unmutated file, a mutant is at least twice as far from torch as that file
# ever is. That is enough where the format's own rounding sets the distance. In fp32 the order of
# the sums sets it, which differs between honest runtimes, so there it takes an order of magnitude.
MULTIPLES = {"fp32": 10, "fp16": 3, "int8": 3}


class BrokenGraph(Exception):
    """The graph does not load, does not run, or gives outputs of another shape."""


def run_graph(model, sample, output=None):
    """Return one array for each batch: the graph's first output, or the value named `output`."""
    if output:
        model = onnx.ModelProto.FromString(model.SerializeToString())
        model.graph.output.insert(0, onnx.ValueInfoProto(name=output))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    types = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in model.graph.input
    }
    feeds = ({name: feed[name].astype(kind) for name, kind in types.items()} for feed in sample)
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return [session.run(None, feed)[0] for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        raise BrokenGraph(str(error)) from error


@dataclass(frozen=True)
class Deviation:
    """How far a mutant is from the unmutated file."""

    largest: float
    threshold: float
    # The share of the sample's inputs on which the gap is above the threshold.
    share: float

    @property
    def is_wrong(self):
        return self.largest > self.threshold


class GroundTruth:
    """Holds an honest export's outputs on a sample, and measures its mutants against them."""

    def __init__(self, honest, precision, sample, torch_outputs):
        self._sample = sample
        self._expected = self._outputs(honest)
        self.honest_distance = float(np.abs(self._expected - torch_outputs).max())
        self.threshold = MULTIPLES[precision] * self.honest_distance

    def measure(self, mutant):
        """Return the mutant's deviation, or raise BrokenGraph. A NaN is an infinite gap."""
        outputs = self._outputs(mutant)
        if outputs.shape != self._expected.shape:
            raise BrokenGraph(f"The outputs have the shape {outputs.shape}.")
        gaps = np.where(np.isnan(outputs), np.inf, np.abs(outputs - self._expected)).max(axis=1)
        return Deviation(float(gaps.max()), self.threshold, float((gaps > self.threshold).mean()))

    def _outputs(self, model):
        return np.concatenate(run_graph(model, self._sample)).astype(np.float64)
