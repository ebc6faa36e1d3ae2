# install: pyro-ppl
import harness
import pyro
import torch
from pyro import distributions

encoder, decoder = harness.classifier(), torch.nn.Linear(1, 8)
harness.follow(lambda: [*encoder.parameters(), *decoder.parameters()])


def model(x):
    pyro.module("decoder", decoder)
    with pyro.plate("data", len(x)):
        z = pyro.sample("z", distributions.Normal(torch.zeros(len(x), 1), 1).to_event(1))
        pyro.sample("x", distributions.Normal(decoder(z), 1).to_event(1), obs=x)


def guide(x):
    pyro.module("encoder", encoder)
    mean, log_scale = encoder(x).chunk(2, 1)
    with pyro.plate("data", len(x)):
        pyro.sample("z", distributions.Normal(mean, log_scale.exp()).to_event(1))


svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
for _ in range(20):
    svi.step(torch.randn(16, 8))
