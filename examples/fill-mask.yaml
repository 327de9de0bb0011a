# tritonproof check examples/fill-mask.yaml
name: fill-mask
model: distilbert/distilbert-base-uncased
task: fill-mask
