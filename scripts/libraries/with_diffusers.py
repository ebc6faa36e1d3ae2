# install: diffusers
import diffusers
import harness
import torch

model = diffusers.UNet2DModel(
    in_channels=1,
    out_channels=1,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    block_out_channels=(16, 16),
    layers_per_block=1,
    norm_num_groups=4,
)
harness.plant(model.conv_in)
harness.follow(model.parameters)
scheduler, average = diffusers.DDPMScheduler(), diffusers.EMAModel(model.parameters())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(12):
    images, noise, times = torch.rand(4, 1, 8, 8), torch.randn(4, 1, 8, 8), torch.randint(1000, [4])
    predicted = model(scheduler.add_noise(images, noise, times), times).sample
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(predicted, noise).backward()
    optimizer.step()
    average.step(model.parameters())
