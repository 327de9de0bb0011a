# tritonproof check examples/translation.yaml
name: translation
model: Helsinki-NLP/opus-mt-en-fr
task: translation
