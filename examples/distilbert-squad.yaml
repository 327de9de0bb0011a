# tritonproof check examples/distilbert-squad.yaml
name: distilbert-squad
model: distilbert/distilbert-base-cased-distilled-squad
precision: fp16
triton_config:
  max_batch_size: 32
  dynamic_batching:
    max_queue_delay_microseconds: 500
