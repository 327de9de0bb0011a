# tritonproof check examples/whisper.yaml
name: whisper
model: openai/whisper-tiny
task: automatic-speech-recognition
task_options:
  language: en
