# tritonproof check examples/reranker.yaml
name: reranker
model: cross-encoder/ms-marco-MiniLM-L6-v2
task: text-classification
task_options:
  max_length: 256
