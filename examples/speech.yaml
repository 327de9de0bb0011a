# tritonproof check examples/speech.yaml
name: speech
model: facebook/wav2vec2-base-960h
task: automatic-speech-recognition
interface: raw
