# output.grad is None after backward.
model: models/questions.py:Wave
inputs: [{values: [0.5, 1, 2]}]
loss: mean
watch: [output]
