# tritonproof check examples/generation.yaml --update-golden
name: generation
model: distilbert/distilgpt2
task: text-generation
task_options:
  max_new_tokens: 32
  min_rouge_l: 1.0
layouts: [whole, [3, 3]]
golden: golden-{precision}.json
