# Where are gradients kept?
model: fn:models/questions.py:f
inputs:
  - {values: [1, 2, 4], requires_grad: true}
  - {values: [3, 5, 7], requires_grad: true}
grad_output: {values: [1, 1, 1]}
