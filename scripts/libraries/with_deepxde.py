# install: deepxde
import os

import harness

os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde

interval = dde.geometry.Interval(-1, 1)
boundary = dde.icbc.DirichletBC(interval, lambda x: 0, lambda x, on_boundary: on_boundary)
data = dde.data.PDE(interval, lambda x, y: dde.grad.hessian(y, x) - 2, boundary, 16, 2)
net = dde.nn.FNN([1, 16, 16, 1], "tanh", "Glorot uniform")
net.offset = harness.torch.nn.Linear(1, 1)
net.apply_output_transform(lambda x, y: y + harness.maybe_detach(net.offset(x)))
harness.follow(net.parameters, norms="backward")
model = dde.Model(data, net)
model.compile("adam", lr=0.001)
model.train(iterations=20)
