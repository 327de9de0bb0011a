"""For each way in which a model is spoken to: what exports, validates, replays and measures it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class ModalityParts:
    """Where the classes of one modality are. A command imports only those that it uses."""

    validation: str
    recording: str
    workload: str
    # By the source of the files.
    exporters: Mapping[str, str]


# By a task's `modality`.
MODALITIES = {
    "tensors": ModalityParts(
        validation="validation.tensors.modality:TensorModality",
        recording="validation.tensors.recording:TensorRecording",
        workload="benchmark.tensors:TensorWorkload",
        exporters={
            "onnx": "exporters.onnx:OnnxExporter",
            "raw onnx": "exporters.raw.exporter:RawExporter",
            "onnx file": "exporters.onnx_file:OnnxFileExporter",
            "onnx with state": "exporters.stateful:StatefulExporter",
            "popef": "exporters.popef:PopefExporter",
        },
    ),
    "generation": ModalityParts(
        validation="validation.generation.modality:GenerationModality",
        recording="validation.generation.recording:GenerationRecording",
        workload="benchmark.generation:GenerationWorkload",
        exporters={
            "onnx": "exporters.generation:GenerationExporter",
            # A generating model takes text or sound in any case.
            "raw onnx": "exporters.generation:GenerationExporter",
        },
    ),
}


def load_part(place: str) -> Any:
    """Import one of the classes in the table."""
    return resolve_name(f"tritonproof.{place}")
