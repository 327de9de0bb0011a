# tritonproof check examples/resnet.yaml
name: resnet
model: microsoft/resnet-50
task: image-classification
# data: ./photos
