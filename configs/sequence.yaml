# A sequence model with keyword inputs: token ids and a mask.
model: models/tagger.py:Tagger
args:
  hidden: 16
inputs:
  tokens: {shape: [4, 12], dtype: int64, range: [0, 100]}
  mask: 4x12:bool
target: 4x12:int64:0..5
loss: cross_entropy
seed: 0
optimizer: {name: adam, lr: 1e-2}
