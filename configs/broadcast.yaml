# Why is this gradient's shape (1,) and its value 2?
model: fn:models/questions.py:add
inputs:
  s: {values: [0.5], requires_grad: true}
  m: 2x3
grad_output: {values: [[1, 0, 0], [1, 0, 0]]}
