# install: torchsde
import harness
import torch
import torchsde


class Equation(torch.nn.Module):
    noise_type, sde_type = "diagonal", "stratonovich"

    def __init__(self):
        super().__init__()
        self.encoder = harness.classifier()
        self.drift, self.diffusion = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def f(self, time, state):
        return self.drift(state).tanh()

    def g(self, time, state):
        return self.diffusion(state).sigmoid()


model = Equation()
harness.follow(model.parameters)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for x, y in torch.utils.data.DataLoader(harness.blobs(), batch_size=20):
    states = torchsde.sdeint(model, model.encoder(x), torch.tensor([0.0, 1.0]), dt=0.25)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(states[-1], y).backward()
    optimizer.step()
