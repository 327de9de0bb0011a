# tritonproof check examples/entities.yaml
name: entities
model: dslim/bert-base-NER
task: token-classification
