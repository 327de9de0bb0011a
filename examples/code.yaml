# tritonproof check examples/code.yaml --run-code --data HumanEval.jsonl.gz --limit 20
name: code
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: code-generation
task_options:
  samples: 2
  max_new_tokens: 128
