"""A strict stand-in for poptorch. It enforces the SDK's documented rules, and computes with torch.

Its "executable" is a torch archive that starts with a line saying so. It must run on Python 3.8.

It follows graphcore/poptorch at c2a8b17: `python/options.py` and `python/ops.py` for the calls, and
`createDevice` in `popart_compiler/source/CompilerImpl.cpp` for the number of IPUs. The variables
STAND_IN_IPUS and STAND_IN_FREE_IPUS say how many IPUs the machine has, and how many are free.
"""

import contextlib
import enum
import io
import json
import os
from pathlib import Path

import torch

__version__ = "3.3.0+stand-in"
MARK = b"NOT POPEF: written by a test's stand-in\n"


class Error(Exception):
    pass


OutputMode = enum.Enum("OutputMode", "All Sum Final EveryN")
AutoStage = enum.Enum("AutoStage", "SameAsIpu AutoIncrement")


class PipelinedExecution:
    def __init__(self, auto_stage):
        assert isinstance(auto_stage, AutoStage)


def _setter(name, is_valid):
    def set_value(self, value):
        if self.values.get("frozen"):
            raise AttributeError("options are frozen once a model has them")
        if not is_valid(value):
            raise ValueError(f"{name} cannot be {value!r}")
        self.values[name] = value

    return set_value


class _Precision:
    setPartialsType = _setter("partials", lambda v: v in (torch.float16, torch.float32))
    enableStochasticRounding = _setter("stochastic", lambda v: isinstance(v, bool))

    def __init__(self, values):
        self.values = values


class Options:
    deviceIterations = _setter("iterations", lambda v: v >= 1)
    replicationFactor = _setter("replicas", lambda v: v >= 1)
    outputMode = _setter("output", lambda v: v is OutputMode.All)
    setExecutionStrategy = _setter("strategy", lambda v: isinstance(v, PipelinedExecution))
    setAvailableMemoryProportion = _setter("memory", lambda v: all(k.startswith("IPU") for k in v))
    useOfflineIpuTarget = _setter("offline", lambda v: v in (1, 2, 21))
    enableExecutableCaching = _setter("cache", lambda v: isinstance(v, str))
    autoRoundNumIPUs = _setter("round", lambda v: isinstance(v, bool))

    def __init__(self):
        self.values = {"iterations": 1, "replicas": 1}
        self.Precision = _Precision(self.values)


_blocks = []
_marks = []


def recomputationCheckpoint(tensor):
    if not isinstance(tensor, torch.Tensor):
        raise ValueError("only a tensor can be a checkpoint")
    _marks.append("checkpoint")
    return tensor


@contextlib.contextmanager
def Attribute(**attributes):
    _marks.extend(f"{name}.{key}" for name, values in attributes.items() for key in values)
    yield


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if hasattr(layer_to_call, "in_block"):
        raise Error("module has already been assigned to a block")
    layer_to_call.in_block = True
    layer_to_call.register_forward_pre_hook(lambda *_: _blocks.append([user_id, ipu_id]))
    return layer_to_call


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus == _device_size(num_ipus) <= int(os.environ.get("STAND_IN_IPUS", 16))


def ipuHardwareVersion():
    assert ipuHardwareIsAvailable()
    return 2


def _device_size(ipus):
    return 1 << (ipus - 1).bit_length()


def _target_size(ipus, options):
    """An offline target has the number of IPUs as it stands. Only a real device is rounded."""
    if options.get("offline"):
        return ipus
    size = _device_size(ipus)
    if size != ipus and not options.get("round"):
        raise Error("the number of IPUs must be a power of two")
    if not ipuHardwareIsAvailable(size) or size > int(os.environ.get("STAND_IN_FREE_IPUS", size)):
        raise Error(f"Failed to acquire {size} IPU(s)")
    return size


def read_executable(path):
    _, facts, archive = Path(path).read_bytes().split(b"\n", 2)
    return json.loads(facts), archive


def require_device_for(facts):
    # A stored file from an earlier stand-in does not say.
    if not ipuHardwareIsAvailable(facts.get("ipus", 1)):
        raise Error(f"no device has the executable's {facts['ipus']} IPUs")


class inferenceModel:
    def __init__(self, model, options):
        if any(module.training for module in model.modules()):
            raise Error("call eval() first")
        options.values["frozen"] = True
        self._model, self._options, self._facts = model, options.values, None

    def compileAndExport(self, filename, *inputs, export_model=True):
        options = self._options
        if "POPTORCH_IPU_MODEL" in os.environ:
            raise Error("only a real or an offline IPU can export")
        if options.get("stochastic") or export_model:
            raise Error("a server could not load this")
        if len(inputs[0]) % (options["iterations"] * options["replicas"]):
            raise Error("the batch must divide by iterations and replicas")
        # Two rows show all that more would, and are far quicker.
        scopes = self._run_noting_scopes([tensor[:2] for tensor in inputs])
        ipus = [ipu for _, ipu in _blocks]
        stages = 1 + sum(ipus[n] != ipus[n - 1] for n in range(1, len(ipus)))
        if options["iterations"] < stages:
            raise Error("device iterations must be at least the number of stages")
        anchors = [f"input/{n}" if n else "input" for n in range(len(inputs))]
        facts = {
            "ipus": _target_size((max(ipus) + 1) * options["replicas"], options),
            "marks": list(_marks),
            "inputs": anchors,
            "outputs": [f"{scope}/Reshape:0" for scope in scopes],
            "weights": [name for name, _ in self._model.named_parameters()],
            "signature": _signature(inputs),
            "blocks": list(_blocks),
            "options": {key: str(value) for key, value in options.items()},
        }
        archive = io.BytesIO()
        if "STAND_IN_SAVES_NO_GRAPH" not in os.environ:
            torch.jit.save(
                torch.jit.trace(self._model.float(), _widened(inputs), check_trace=False), archive
            )
        Path(filename).write_bytes(MARK + json.dumps(facts).encode() + b"\n" + archive.getvalue())

    def loadExecutable(self, filename):
        self._facts = read_executable(filename)[0]
        require_device_for(self._facts)
        # On attaching, the host model's weights are uploaded by name.
        if self._facts["weights"] != [name for name, _ in self._model.named_parameters()]:
            raise Error("the model's weights are not those of the executable")

    def __call__(self, *inputs):
        if self._options.get("offline") or self._facts is None:
            raise Error("there is no device to run on")
        if _signature(inputs) != self._facts["signature"]:
            raise Error("shapes and types must be those that were compiled")
        with torch.no_grad():
            return self._model.float()(*_widened(inputs))

    def destroy(self):
        self._facts = None

    def _run_noting_scopes(self, inputs):
        """An output is named after the module that ran its last op."""
        makers, hooks = {}, []
        for name, module in self._model.named_modules():

            def note(_module, _inputs, output, name=name):
                makers.setdefault(id(output), (name, output))

            hooks.append(module.register_forward_hook(note))
        _blocks.clear()
        _marks.clear()
        with torch.no_grad():
            # torch 2.0 has no fp16 products on the CPU.
            outputs = self._model.float()(*_widened(inputs))
        for hook in hooks:
            hook.remove()
        return [makers[id(output)][0].replace(".", "/") for output in outputs]


def _signature(inputs):
    return [[str(tensor.dtype), *tensor.shape] for tensor in inputs]


def _widened(inputs):
    return tuple(t.float() if t.is_floating_point() else t.long() for t in inputs)
