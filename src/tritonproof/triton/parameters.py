"""Keep a config's `parameters` out of reports. They are free text, and people put tokens there."""

from collections.abc import Mapping
from typing import Any

from tritonproof.redaction import HIDDEN

# The settings whose values are safe to show.
_KNOWN = {
    # ONNX Runtime and its accelerators
    *("execution_mode", "intra_op_thread_count", "inter_op_thread_count", "enable_mem_arena"),
    *("enable_mem_pattern", "memory.enable_memory_arena_shrinkage", "cudnn_conv_algo_search"),
    *("arena_extend_strategy", "gpu_mem_limit", "do_copy_in_default_stream", "use_tf32"),
    *("use_ep_level_unified_stream", "precision_mode", "max_workspace_size_bytes"),
    # PyTorch
    *("INFERENCE_MODE", "DISABLE_OPTIMIZED_EXECUTION", "DISABLE_CUDNN", "ENABLE_WEIGHT_SHARING"),
    *("ENABLE_CACHE_CLEANING", "INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT"),
    # OpenVINO
    *("NUM_STREAMS", "INFERENCE_NUM_THREADS", "INFERENCE_PRECISION_HINT", "PERFORMANCE_HINT"),
    # FIL
    *("model_type", "predict_proba", "output_class", "threshold"),
    # TensorRT-LLM
    *("gpt_model_type", "batch_scheduler_policy", "max_beam_width", "decoding_mode"),
    *("exclude_input_in_output", "enable_kv_cache_reuse", "kv_cache_free_gpu_mem_fraction"),
    *("add_special_tokens", "skip_special_tokens"),
    # Python, Poplar and our own exports
    *("FORCE_CPU_ONLY_INPUT_TENSORS", "synchronous_execution", "timeout_ns"),
    *("generation_defaults", "devices", "python_packages"),
}


def without_private_values(config: Any) -> Any:
    """Return a copy of a config with stars for the value of each parameter that we do not know.

    Accelerators and repository agents have parameters too.
    """
    if isinstance(config, list):
        return [without_private_values(item) for item in config]
    if not isinstance(config, Mapping):
        return config
    return {
        key: _hidden(value) if key == "parameters" else without_private_values(value)
        for key, value in config.items()
    }


def _hidden(parameters: Mapping[str, Any]) -> dict[str, Any]:
    shown = dict(parameters)
    for name in parameters.keys() - _KNOWN:
        shown[name] = {"string_value": HIDDEN} if isinstance(shown[name], Mapping) else HIDDEN
    return shown
