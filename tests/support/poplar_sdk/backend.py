"""A stand-in for the Poplar backend, inside the real Triton. Run as a script, it is the "IPU"."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path


class TritonPythonModel:
    def initialize(self, arguments):
        import triton_python_backend_utils as triton

        self.triton, self.config = triton, json.loads(arguments["model_config"])
        python, script = json.loads(os.environ["STAND_IN_IPU"])
        command = [python, script, triton.get_model_dir()]
        self.ipu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        triton = self.triton
        pickle.dump({t.name(): t.as_numpy().tolist() for t in request.inputs()}, self.ipu.stdin)
        self.ipu.stdin.flush()
        outputs = pickle.load(self.ipu.stdout)
        if outputs is None:
            return triton.InferenceResponse(error=triton.TritonError("not the compiled shape"))
        import numpy as np

        kind = triton.triton_string_to_numpy(self.config["output"][0]["data_type"])
        return triton.InferenceResponse(
            [triton.Tensor(n, np.array(v, kind)) for n, v in outputs.items()]
        )


def run_ipu(folder):
    import io

    import poptorch
    import torch

    facts, archive = poptorch.read_executable(folder / "executable.popef")
    poptorch.require_device_for(facts)
    names, graph = (
        json.loads((folder / "name_map.json").read_text()),
        torch.jit.load(io.BytesIO(archive)),
    )
    while sys.stdin.buffer.peek(1):
        given = pickle.load(sys.stdin.buffer)
        inputs, outputs = [torch.tensor(given[names[anchor]]) for anchor in facts["inputs"]], None
        if list(inputs[0].shape) == facts["signature"][0][1:]:
            with torch.no_grad(), torch.jit.optimized_execution(False):
                outputs = {
                    names[facts["outputs"][n]]: t.tolist() for n, t in enumerate(graph(*inputs))
                }
        pickle.dump(outputs, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    run_ipu(Path(sys.argv[1]))
