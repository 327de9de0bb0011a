# tritonproof check examples/segmentation.yaml
name: segmentation
model: nvidia/segformer-b0-finetuned-ade-512-512
task: image-segmentation
