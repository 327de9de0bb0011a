# tritonproof check examples/vit.yaml
name: vit
model: google/vit-base-patch16-224
task: image-classification
stages: 2
