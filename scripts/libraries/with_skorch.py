# install: skorch
import harness
import skorch
import torch

model = harness.classifier()
harness.follow(model.parameters, norms="backward")
x, y = harness.blobs().tensors
estimator = skorch.NeuralNetClassifier(
    model, criterion=torch.nn.CrossEntropyLoss, max_epochs=3, batch_size=32, lr=0.1
)
estimator.fit(x.numpy(), y.numpy())
