# tritonproof check examples/sounds.yaml
name: sounds
model: MIT/ast-finetuned-audioset-10-10-0.4593
task: audio-classification
