# install: botorch
import gpytorch
import harness
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP


class Mean(gpytorch.means.ConstantMean):
    def forward(self, x):
        return harness.maybe_detach(super().forward(x))


x = torch.rand(20, 2, dtype=torch.float64)
model = SingleTaskGP(x, (6 * x).sin().sum(1, keepdim=True), mean_module=Mean())
harness.follow(model.parameters, norms="backward")
fit_gpytorch_mll(gpytorch.ExactMarginalLogLikelihood(model.likelihood, model))
