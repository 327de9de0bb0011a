"""A repository whose models have the signatures of the vLLM backend and of TensorRT-LLM.

The signatures follow src/model.py of triton-inference-server/vllm_backend, and the ensemble's
config.pbtxt in triton-inference-server/tensorrtllm_backend. The code is in engine_backend.py.
"""

import shutil
from pathlib import Path

from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

MAX_MODEL_LEN = 200


def tensors(datatype, names, dims=(1,), **more):
    return [
        {"name": name, "data_type": f"TYPE_{datatype}", "dims": list(dims), **more}
        for name in names.split()
    ]


def optional(datatype, names, dims=(1,)):
    return tensors(datatype, names, dims, optional=True)


TEXT_INPUT = tensors("STRING", "text_input")
TEXT_OUTPUT = tensors("STRING", "text_output", [-1])
INPUT_IDS = tensors("INT32", "input_ids", [-1])
OUTPUT_IDS = tensors("INT32", "output_ids", [-1])
NUMBERS = tensors("FP32", "output_log_probs context_logits", [-1, -1])
SHARED_SETTINGS = [
    *tensors("INT32", "max_tokens"),
    *optional("INT32", "top_k"),
    *optional("FP32", "top_p temperature"),
    *optional("BOOL", "stream return_log_probs return_context_logits"),
]
SETTINGS = [
    *SHARED_SETTINGS,
    *optional("STRING", "bad_words stop_words", [-1]),
    *optional("BOOL", "exclude_input_in_output"),
    *optional("UINT64", "seed"),
]
# Early releases required the lists of words, and always echoed the prompt by default.
EARLY_SETTINGS = [
    *SHARED_SETTINGS,
    *tensors("STRING", "bad_words stop_words", [-1]),
    *optional("UINT64", "random_seed"),
]


def write_engines(root, version):
    """Write 'vllm', 'llmapi', 'ensemble' (decoupled, with numbers) and 'early' (neither).

    Return the file that names the export that they serve.
    """
    root.mkdir()
    weights = root / "weights.txt"
    weights.write_text(str(version))

    def write(name, **config):
        (root / name / "1").mkdir(parents=True)
        message = json_format.ParseDict({"name": name, **config}, ModelConfig())
        (root / name / "config.pbtxt").write_text(text_format.MessageToString(message))

    def python(name, inputs, outputs, batch=8, decoupled=False, **options):
        options = {"role": name, "weights": weights, "max_model_len": MAX_MODEL_LEN} | options
        write(
            name,
            backend="python",
            max_batch_size=batch,
            input=inputs,
            output=outputs,
            model_transaction_policy={"decoupled": decoupled},
            parameters={key: {"string_value": str(value)} for key, value in options.items()},
        )
        shutil.copy(Path(__file__).with_name("engine_backend.py"), root / name / "1/model.py")
        shutil.copytree(version / "decoding", root / name / "1/decoding")
        return {
            "model_name": name,
            "model_version": -1,
            "input_map": {each["name"]: each["name"] for each in inputs},
            "output_map": {each["name"]: each["name"] for each in outputs},
        }

    flags = "stream exclude_input_in_output return_logprobs"
    flags += " return_num_input_tokens return_num_output_tokens"
    inputs = [*TEXT_INPUT, *optional("STRING", "sampling_parameters"), *optional("BOOL", flags)]
    outputs = [*TEXT_OUTPUT, *tensors("STRING", "logprobs", [-1])]
    outputs += tensors("UINT32", "num_input_tokens") + tensors("UINT32", "num_output_tokens", [-1])
    python("vllm", inputs, outputs, batch=0, decoupled=True)

    # This follows triton_backend/all_models/llmapi of NVIDIA/TensorRT-LLM.
    named = {"INT32": "max_tokens top_k seed", "FP32": "temperature top_p"}
    named["BOOL"] = "exclude_input_from_output"
    inputs = tensors("STRING", "text_input", [-1]) + optional("BOOL", "streaming stop")
    inputs += optional("STRING", "sampling_param_stop", [-1])
    for datatype, names in named.items():
        inputs += optional(datatype, " ".join(f"sampling_param_{n}" for n in names.split()))
    outputs = tensors("STRING", "text_output finish_reason stop_reason", [-1])
    python("llmapi", inputs, outputs, batch=0, decoupled=True)

    first = python("preprocessing", TEXT_INPUT, INPUT_IDS)
    last = python("postprocessing", OUTPUT_IDS, TEXT_OUTPUT)
    for name, settings, full in (("ensemble", SETTINGS, True), ("early", EARLY_SETTINGS, False)):
        middle = python(
            f"{name}_engine",
            INPUT_IDS + settings,
            OUTPUT_IDS + NUMBERS,
            decoupled=full,
            role="tensorrt_llm",
            normalize_log_probs=str(not full).lower(),
            gather_context_logits=str(full).lower(),
        )
        write(
            name,
            platform="ensemble",
            max_batch_size=8,
            input=TEXT_INPUT + settings,
            output=TEXT_OUTPUT + NUMBERS,
            ensemble_scheduling={"step": [first, middle, last]},
        )
    return weights
