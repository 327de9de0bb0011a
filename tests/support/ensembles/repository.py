"""Describe an ensemble's steps, and write them into a model repository."""

import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.deployments import write_config

SCRIPTS = Path(__file__).with_name("scripts")


@dataclass(frozen=True)
class Wire:
    """A tensor as one step names it, and as the ensemble does if that differs."""

    name: str
    datatype: str
    dims: tuple[int, ...]
    outside: str = ""

    def named(self, name):
        """Return the same tensor of the ensemble, under another step's name for it."""
        return replace(self, name=name, outside=self.outside or self.name)

    @property
    def exposed(self):
        """The tensor as an input or output of the ensemble itself."""
        return replace(self, name=self.outside or self.name)


@dataclass(frozen=True)
class Member:
    """One model of the repository: a script, an ONNX network, or an ensemble of others."""

    name: str
    inputs: tuple[Wire, ...]
    outputs: tuple[Wire, ...]
    # The name of a file in `scripts`.
    script: str = ""
    settings: dict = field(default_factory=dict)
    # Pairs of a piece of the script, and what stands in its place.
    edits: tuple[tuple[str, str], ...] = ()
    # By the name that each gets in the version's folder.
    files: dict[str, Path] = field(default_factory=dict)
    steps: tuple["Member", ...] = ()
    max_batch_size: int = 8

    def write(self, root):
        """Write this model and its steps. One that is there already is shared."""
        for step in self.steps:
            step.write(root)
        folder = Path(root, self.name)
        if folder.exists():
            return
        ports = {"input": _entries(self.inputs), "output": _entries(self.outputs)}
        write_config(folder, ports | {"max_batch_size": self.max_batch_size} | self._platform())
        for name, source in self.files.items():
            shutil.copyfile(source, folder / "1" / name)
        if self.script:
            (folder / "1/model.py").write_text(self._source())
            (folder / "1/settings.json").write_text(json.dumps(self.settings))
            shutil.copy(SCRIPTS / "step.py", folder / "1")

    def _source(self):
        source = (SCRIPTS / f"{self.script}.py").read_text()
        for old, new in self.edits:
            assert source.count(old) == 1, f"{self.script}.py must hold {old!r} once"
            source = source.replace(old, new)
        return source

    def _platform(self):
        if self.steps:
            steps = [
                {
                    "model_name": step.name,
                    "model_version": -1,
                    "input_map": {wire.name: wire.exposed.name for wire in step.inputs},
                    "output_map": {wire.name: wire.exposed.name for wire in step.outputs},
                }
                for step in self.steps
            ]
            return {"platform": "ensemble", "ensemble_scheduling": {"step": steps}}
        shared = {"dynamic_batching": {} if self.max_batch_size else None}
        shared |= {"instance_group": [{"count": 1}]}
        if self.script:
            return shared | {"backend": "python"}
        threads = {"intra_op_thread_count": {"string_value": "1"}}
        return shared | {"backend": "onnxruntime", "parameters": threads}


def chain(name, inputs, outputs, *steps):
    """Return the ensemble of these steps, which takes and gives those of their tensors."""
    sides = (tuple(wire.exposed for wire in side) for side in (inputs, outputs))
    return Member(name, *sides, steps=steps, max_batch_size=steps[0].max_batch_size)


def _entries(wires):
    return [{"name": w.name, "data_type": f"TYPE_{w.datatype}", "dims": [*w.dims]} for w in wires]
