# tritonproof check examples/image-embeddings.yaml
name: image-embeddings
model: facebook/dinov2-small
task: image-feature-extraction
interface: raw
