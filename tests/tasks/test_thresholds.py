import pytest
import transformers

from tritonproof.tasks.thresholds import length_thresholds

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0}


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("bert", {}, []),
        ("gpt2", {}, []),
        ("llama", {}, []),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 300}, [300]),
        ("phi3", {"rope_parameters": LONG_ROPE, "sliding_window": 2047}, [2047, 4096]),
        ("mistral", {"sliding_window": 3000}, [3000]),
        ("qwen2", {"sliding_window": 3000, "use_sliding_window": False}, []),
        ("gemma3", {"text_config": {"sliding_window": 512}}, [512]),
        ("llama4_text", {"attention_chunk_size": 100, "floor_scale": 200}, [100, 200]),
        ("modernbert", {"local_attention": 128}, [64, 128]),
        ("longformer", {"attention_window": [32, 512]}, [16, 32, 256, 512]),
        ("big_bird", {"block_size": 64, "num_random_blocks": 3}, [704]),
        ("big_bird", {"attention_type": "original_full"}, []),
        ("t5", {}, [128]),
        ("deberta-v2", {"max_relative_positions": -1}, []),
        ("deberta-v2", {"max_relative_positions": 400, "position_buckets": 256}, [128, 256, 400]),
    ],
)
def test_the_lengths_that_a_config_names_are_listed(model_type, settings, expected):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    assert length_thresholds(config) == expected
