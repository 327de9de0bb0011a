# tritonproof check examples/detection.yaml
name: detection
model: facebook/detr-resnet-50
task: object-detection
interface: raw
task_options:
  threshold: 0.7
