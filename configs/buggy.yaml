# A model with a bug: `gradcli check` fails, and names the line.
model: models/buggy.py:Net
inputs: [4x8]
