# install: monai pytorch-ignite
import harness
import monai
import torch

model = monai.networks.nets.UNet(2, 1, 2, channels=(4, 8), strides=(2,), num_res_units=1)
harness.plant(model.model[0])
harness.follow(model.parameters)
images = torch.rand(56, 1, 8, 8)
items = [{"image": each, "label": (each > 0.5).long()} for each in images]
monai.engines.SupervisedTrainer(
    device="cpu",
    max_epochs=1,
    train_data_loader=monai.data.DataLoader(items, batch_size=4, shuffle=True),
    network=model,
    optimizer=torch.optim.Adam(model.parameters()),
    loss_function=monai.losses.DiceCELoss(to_onehot_y=True, softmax=True),
).run()
