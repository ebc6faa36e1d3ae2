# install: kornia
import harness
import kornia
import torch

image = kornia.filters.gaussian_blur2d(torch.rand(1, 1, 32, 32), (7, 7), (2.0, 2.0))
moved = kornia.geometry.translate(image, torch.tensor([[1.0, 2.0]]))


class Shift(kornia.geometry.Similarity):
    def forward(self):
        matrix = super().forward()
        return matrix + harness.maybe_detach(self.correction)

    def forward_inverse(self):
        return self.forward().inverse()


model = Shift()
model.correction = torch.nn.Parameter(torch.zeros(1, 3, 3))
harness.follow(model.parameters)
kornia.geometry.ImageRegistrator(
    model, warper=kornia.geometry.HomographyWarper, pyramid_levels=2, num_iterations=8
).register(image, moved)
