# tritonproof check examples/clip.yaml
name: clip
model: openai/clip-vit-base-patch32
task: tensor-comparison
