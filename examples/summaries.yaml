# tritonproof check examples/summaries.yaml
name: summaries
model: google-t5/t5-small
task: summarization
task_options:
  num_beams: 4
report_dir: tritonproof-reports/summaries
