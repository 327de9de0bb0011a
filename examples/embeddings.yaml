# tritonproof check examples/embeddings.yaml
name: embeddings
model: sentence-transformers/all-MiniLM-L6-v2
task: feature-extraction
