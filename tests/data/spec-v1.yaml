model: ../../configs/models/buggy.py:Net
args: {}
trust_remote_code: false
inputs:
  - {shape: [4, 8], dtype: float32, range: [-1, 1], requires_grad: true}
target: {values: [0, 1, 1, 0], dtype: int64}
loss: cross_entropy
seed: 1
device: cpu
mode: train
autocast: bfloat16
passes: 2
steps: 1
optimizer: {name: sgd, lr: 1e-3, momentum: 0.9}
watch: [h]
activations: true
values: true
verify: true
allow:
  - {code: detached, parameters: "enc.*", reason: a fixed encoder}
