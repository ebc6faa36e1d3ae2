# An image classifier under the loss that it is trained with.
model: resnet18
args: {num_classes: 10}
inputs: [4x3x64x64]
target: 4:int64:0..10
loss: cross_entropy
optimizer: {name: sgd, lr: 1e-3, momentum: 0.9}
