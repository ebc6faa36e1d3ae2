# I want the gradients of two locals in forward.
model: models/questions.py:Wave
inputs: [{values: [0.5, 1, 2]}]
loss: sum
watch: [wave, shifted]
