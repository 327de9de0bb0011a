# Graphcore's squad_large_384, under its own key names. As it stands, an ensemble of 8 ONNX stages.
#   tritonproof export examples/squad-large-384.yaml --dry-run
#   tritonproof check examples/squad-large-384.yaml --data dev-v1.1.json --limit 200
#   tritonproof check examples/squad-large-384.yaml --format popef --launcher binary
name: squad-large-384
model: google-bert/bert-large-uncased-whole-word-masking-finetuned-squad
precision: fp16
pipeline:
  ipus_per_replica: 8
  layers_per_ipu: [2, 3, 3, 3, 3, 3, 3, 4]
  matmul_proportion: [0.08, 0.25, 0.32, 0.32, 0.36, 0.38, 0.4, 0.32]
  sequence_length: 384
  micro_batch_size: 2
  device_iterations: 16
  replication_factor: 1
  embedding_serialization_factor: 1
  enable_half_partials: true
server:
  # On a few CPU cores, a batch of full rows takes minutes.
  request_timeout: 600
