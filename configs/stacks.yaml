# My stacked outputs get None.
model: models/questions.py:Stacks
inputs: [8x24x3]
target: 8x24x16
output: 2
loss: mse
watch: [output.0, output.1, u]
