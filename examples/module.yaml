# tritonproof check examples/module.yaml
name: module
model: filters.py:make
dynamic_axes:
  signal: {2: time}
