# install: gpytorch
import gpytorch
import harness
import torch


class DeepKernel(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.features, self.mean = harness.classifier(), gpytorch.means.LinearMean(2)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        x = self.features(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


x = torch.randn(32, 8)
y = x.sum(1).sin()
model = DeepKernel(x, y)
harness.follow(model.parameters)
likelihood = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(15):
    optimizer.zero_grad()
    (-likelihood(model(x), y)).backward()
    optimizer.step()
