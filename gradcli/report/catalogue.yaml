# Read by `gradcli explain`, scripts/findings-page and the tests, which run every example.
# Examples assume `import torch` and `from torch import nn`.

unused:
  severity: error
  summary: "a parameter is never read in forward"
  explanation: >-
    Autograd gives a gradient only to what the loss was computed from, so this parameter keeps
    its initial value, and DistributedDataParallel refuses to go on. The finding points at where
    it was created. A branch that is skipped at random, and gets its gradient on a retry, is
    info.
  help: >-
    use it in `forward`, remove it, or freeze it if it should not train
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
    -         return self.head(x)
    +         return self.head(self.enc(x))

dead-end:
  severity: error
  summary: "a result never reaches the loss"
  explanation: >-
    The parameter is read, but what is computed from it is overwritten, only logged, or returned
    in an output that the loss ignores. The finding points at the value that is dropped.
  help: >-
    use this value on the way to the loss, or remove the layers that compute it
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              h = self.enc(x)
    -         return self.head(x)
    +         return self.head(h)

detached:
  severity: error
  summary: "the autograd graph is cut between a parameter and the loss"
  explanation: >-
    `.detach()`, `.data`, `torch.tensor(t)`, `nn.Parameter(t)`, a copy, and a trip through NumPy
    or a Python number all keep the numbers and drop the graph. The loss depends on the
    parameter, and autograd cannot see it. The finding points at the cut.
  help: >-
    keep the value a tensor in the autograd graph, or freeze what should not train
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
    -         h = self.enc(x).detach()
    +         h = self.enc(x)
              return self.head(h)

no-grad:
  severity: error
  summary: "a value is computed with gradients off"
  explanation: >-
    Nothing is recorded under `torch.no_grad()`, `torch.inference_mode()` or
    `torch.set_grad_enabled(False)`, nor in a reentrant checkpoint when none of its inputs
    requires a gradient. The finding points at the block or the call.
  help: >-
    compute it with gradients on, or freeze what should not train
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
    -         with torch.no_grad():
    -             h = self.enc(x)
    +         h = self.enc(x)
              return self.head(h)

non-differentiable:
  severity: error
  summary: "an op on the way to the loss has no derivative"
  explanation: >-
    Indices, comparisons, integer casts and `.sample()` give results that autograd cannot
    differentiate. The finding points at the op.
  help: >-
    use a smooth stand-in, such as softmax for argmax or sigmoid for a threshold
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
    -         gate = (self.enc(x) > 0).float()
    +         gate = self.enc(x).sigmoid()
              return self.head(gate * x)

unregistered:
  severity: error
  summary: "`model.parameters()` misses a layer or learnable tensor"
  explanation: >-
    Layers in a plain list or dict, tensors with `requires_grad=True`, and layers built inside
    `forward` get gradients, but the optimizer never receives them. The finding points at the
    assignment.
  help: >-
    hold layers in `nn.ModuleList` or `nn.ModuleDict`, and tensors in `nn.Parameter`
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
    -         self.layers = [nn.Linear(8, 8)]
    +         self.layers = nn.ModuleList([nn.Linear(8, 8)])
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              return self.head(self.layers[0](x))

non-leaf:
  severity: error
  summary: "a would-be parameter is a computed tensor"
  explanation: >-
    Any op on a parameter, `.to()` and `* 0.02` included, gives a tensor that is not a leaf.
    PyTorch keeps no `.grad` for it and no optimizer can update it. The finding points at where
    it was made. A script that merely reads such a `.grad` gets a warning.
  help: >-
    finish computing the value first, and make it a parameter last
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
    -         self.scale = nn.Parameter(torch.randn(8)) * 0.02
    +         self.scale = nn.Parameter(torch.randn(8) * 0.02)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              return self.head(x * self.scale)

frozen:
  severity: info
  summary: "a parameter has `requires_grad=False`"
  explanation: >-
    Freezing is usually intended, so this is info. It is an error when nothing is left to train, or
    when `forward` freezes a trainable parameter only while it reads it. The finding points at
    where it was frozen.
  help: ""
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)
    -         self.requires_grad_(False)
    +         self.enc.requires_grad_(False)

          def forward(self, x):
              return self.head(self.enc(x))

zero-gradient:
  severity: warning
  summary: "the graph is not cut, but the gradient is exactly zero"
  explanation: >-
    A dead ReLU, a saturated clamp, rounding, or two factors that both start at zero turn a live
    gradient into zeros. The finding points at that op. It is info where it goes away by itself:
    behind a zero-initialized head or LoRA factor, or under stochastic depth.
  help: >-
    keep the op's input where it has a slope, or use a straight-through estimator
  command: gradcli check example.py --input 4x8 --fail-on warning
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              h = self.enc(x)
    -         h = h.round()
    +         h = h + (h.round() - h).detach()
              return self.head(h)

non-finite:
  severity: error
  summary: "the loss or a gradient is NaN or Inf"
  explanation: >-
    The finding points at the op, forward or backward, that first gives the harmful value. A `-inf`
    mask, or a NaN that a later op discards, is not blamed. `torch.where` does not protect the
    branch it discards: zero times an infinite slope is NaN.
  help: >-
    keep the operand inside the op's domain, with a clamp or a small epsilon before the op
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              h = self.enc(x)
              squares = (h - h[0]).square()
    -         return self.head(squares.sqrt())
    +         return self.head((squares + 1e-12).sqrt())

in-place:
  severity: error
  summary: "a tensor saved for backward was overwritten"
  explanation: >-
    Many ops keep their input or result for the backward pass. Writing to that tensor, or to any
    view of its memory, makes backward raise. The finding points at the write, and shows the op
    that had saved the tensor.
  help: >-
    use the out-of-place form, or `.clone()` the tensor before the write
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              h = self.enc(x).sigmoid()
    -         h += x
    +         h = h + x
              return self.head(h)

loss-broadcast:
  severity: warning
  summary: "prediction and target expand against each other"
  explanation: >-
    Shapes Nx1 and N broadcast to NxN, so every prediction is compared with every target and the
    model learns their mean. The finding points at the op. A pairwise term that is meant is
    left alone: one that is read as a matrix, or whose axis is added for an op that needs pairs.
  help: >-
    give both the same shape first, with `.squeeze()` or `.unsqueeze()`
  command: gradcli check example.py --input 4x8 --fail-on warning
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.head = nn.Linear(8, 1)

          def forward(self, x):
              target = x.sum(dim=1)
    -         return (self.head(x) - target).square().mean()
    +         return (self.head(x).squeeze(1) - target).square().mean()

dead-term:
  severity: warning
  summary: "a term of the loss trains nothing"
  explanation: >-
    The term is computed from trainable parameters and gives none of them a gradient in any pass,
    or it compares a value with itself. Other terms still train the model, so the loss falls and
    nothing looks wrong. A weight of 0, a satisfied hinge, a constant, and a `.detach()` in the
    term's own statement or on another term's target are left alone.
  help: >-
    compute the term with torch ops on tensors that are still in the graph, or leave it out of the loss
  command: gradcli check example.py --input 4x8 --fail-on warning
  example: |2
      class Net(nn.Linear):
          def forward(self, x):
              penalty = self.weight.abs().sum()
    -         return super().forward(x).square().mean() + 0.1 * penalty.item()
    +         return super().forward(x).square().mean() + 0.1 * penalty
      model = Net(8, 2)

cut-path:
  severity: warning
  summary: "one of a parameter's paths to the loss is cut from the graph"
  explanation: >-
    A tensor is rebuilt from tensors, numbers or NumPy, or is sampled with no reparameterization
    and no density in the loss. The parameter keeps the rest of its gradient, which is then
    plausible and wrong. A rebuilt tensor that serves only as a target or a weight of the loss, or
    as the model's next input, is left alone. Under `--terms` and `--verify`, stop-gradients that
    are meant are listed as info.
  help: >-
    compute it with torch ops; if no gradient should pass, say so with `.detach()` on the result
  command: gradcli check example.py --input 4x8 --fail-on warning
  example: |2
      class Net(nn.Linear):
          def forward(self, x):
              h = super().forward(x)
    -         return h / torch.tensor([row.norm() for row in h.T])
    +         return h / torch.stack([row.norm() for row in h.T])
      model = Net(8, 2)

double-activation:
  severity: warning
  summary: "a softmax or sigmoid goes into a loss that applies it again"
  explanation: >-
    `cross_entropy` and `binary_cross_entropy_with_logits` take logits. Given probabilities, they
    cannot fall far, and the model learns slowly. `log_softmax` before `cross_entropy` changes
    nothing, and is left alone.
  help: >-
    give the loss the logits, and apply the activation only for predictions
  command: gradcli check example.py --input 4x8 --target 4:int64:0..3 --loss cross_entropy --fail-on warning
  example: |2
    - model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=1))
    + model = nn.Sequential(nn.Linear(8, 3))

wrong-backward:
  severity: error
  summary: "the gradient is not the derivative of the loss"
  explanation: >-
    `--verify` compares each `torch.autograd.Function` with central differences on the inputs
    that it really got. A straight-through, surrogate, scaling or sign-reversing backward
    differs on purpose, and is info. It also finds a checkpoint that recomputes something else, a
    hook that changes a gradient, and a write through `.data` to what backward needs.
  help: >-
    derive it again, and confirm it with `torch.autograd.gradcheck`
  command: gradcli check example.py --input 4x8 --verify
  example: |2
      class Square(torch.autograd.Function):
          @staticmethod
          def forward(ctx, x):
              ctx.save_for_backward(x)
              return x * x

          @staticmethod
          def backward(ctx, grad):
    -         return grad * ctx.saved_tensors[0]
    +         return grad * 2 * ctx.saved_tensors[0]

      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              return self.head(Square.apply(self.enc(x)))

vanishing:
  severity: warning
  summary: "the gradient fades on its way to the first layers"
  explanation: >-
    The first weight's RMS gradient is below 1e-5 of the largest weight's, and the drop builds
    up over several layers, or over the steps of a recurrent one. Biases, embeddings, exact zeros
    and one or two small gains do not count, since healthy models have all of these.
  help: >-
    add skip connections or normalization, or match the initialization to the activation
  command: gradcli check example.py --input 4x8 --fail-on warning
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(14))

          def forward(self, x):
              for layer in self.layers:
    -             x = layer(x).sigmoid()
    +             x = x + layer(x).tanh()
              return x

exploding:
  severity: warning
  summary: "weight gradients are huge"
  explanation: >-
    A weight's RMS gradient is above 1e6. It is info where a batch normalization sees four
    values or fewer, since a tiny input does that to healthy models.
  help: >-
    scale the initialization and the inputs down, add normalization, or lower the learning rate
  command: gradcli check example.py --input 4x8 --fail-on warning
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(14))
              for layer in self.layers:
    -             nn.init.normal_(layer.weight, std=3.0)
    +             nn.init.orthogonal_(layer.weight)

          def forward(self, x):
              for layer in self.layers:
                  x = layer(x)
              return x

not-in-optimizer:
  severity: error
  summary: "a parameter gets gradients, and nothing updates it"
  explanation: >-
    It is in no optimizer, and its values never change. The finding points at the optimizer's
    creation, or at the line that replaced the layer afterwards. A whole model kept in eval mode
    as a fixed function is info.
  help: >-
    give it to the optimizer, or freeze it if it should not train
  command: gradcli run example.py
  example: |2
      model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    - optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    + optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(5):
          model.zero_grad()
          model(torch.randn(4, 8)).square().mean().backward()
          optimizer.step()

stale-gradient:
  severity: error
  summary: "a gradient that was already applied is applied again"
  explanation: >-
    `backward()` adds to `.grad`. Unless it is cleared after an update, each step applies the
    sum of all gradients so far. Accumulating several passes before one update is fine. Two
    updates with no backward pass between them apply one gradient twice.
  help: >-
    call the optimizer's `zero_grad()` after each update, and inside the closure if there is one
  command: gradcli run example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(5):
    +     optimizer.zero_grad()
          model(torch.randn(4, 8)).square().mean().backward()
          optimizer.step()

cleared-before-step:
  severity: error
  summary: "a gradient is thrown away unused"
  explanation: >-
    The gradients of a backward pass are cleared before any update has used them. The finding
    points at the `zero_grad`.
  help: >-
    move this `zero_grad()` to just after the `step()`
  command: gradcli run example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(5):
          model(torch.randn(4, 8)).square().mean().backward()
    -     optimizer.zero_grad()
          optimizer.step()
    +     optimizer.zero_grad()

loop-order:
  severity: warning
  summary: "a call of the training loop comes at the wrong moment"
  explanation: >-
    A clip runs before backward, after the step, on scaled gradients, on each micro-batch, with a
    limit of 0, or on nothing that is then stepped. Or an optimizer with state is rebuilt for every
    step, or `backward` is given the loss itself as its argument. Clipping each sample's gradient separately is fine.
  help: >-
    the order is `backward`, `unscale_`, clip, `step`, `zero_grad`
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(5):
          optimizer.zero_grad()
    -     nn.utils.clip_grad_norm_(model.parameters(), 1.0)
          model(torch.randn(4, 8)).square().mean().backward()
    +     nn.utils.clip_grad_norm_(model.parameters(), 1.0)
          optimizer.step()

unintended-update:
  severity: warning
  summary: "weights move that should not, or by another optimizer's loss"
  explanation: >-
    Momentum or weight decay moves what was frozen or masked, a freeze freezes nothing, or an update
    includes what another optimizer's loss left in `.grad`. It is an error under `--expect frozen`.
  help: >-
    call `.requires_grad_(False)` before the optimizer is made
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    - model[0].requires_grad = False
    + model[0].requires_grad_(False)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(5):
          optimizer.zero_grad()
          model(torch.randn(4, 8)).square().mean().backward()
          optimizer.step()

graph-retained:
  severity: warning
  summary: "the graphs of finished steps stay alive"
  explanation: >-
    A tensor with a `grad_fn` keeps its graph. A running total or a list of such tensors makes memory
    grow with every step. It is found in the traced steps, once the number has grown six times in
    a row; a window of the latest few is no finding.
  help: >-
    call `.item()` or `.detach()` on the tensor before storing it
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      total = 0
      for _ in range(10):
          optimizer.zero_grad()
          loss = model(torch.randn(4, 8)).square().mean()
          loss.backward()
          optimizer.step()
    -     total += loss
    +     total += loss.item()

no-update:
  severity: warning
  summary: "weights get gradients and never move"
  explanation: >-
    The optimizer is never stepped, the learning rate stays 0, or each update is too small for
    the weights' dtype. It is also reported when a schedule takes the rate below a thousandth of its peak
    for more than half of the run. The finding points at the likeliest line.
  help: >-
    call `optimizer.step()` after `backward()`
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(5):
          optimizer.zero_grad()
          model(torch.randn(4, 8)).square().mean().backward()
    +     optimizer.step()

graph-reused:
  severity: error
  summary: "backward reaches a graph that was already freed"
  explanation: >-
    `backward()` frees what the graph saved. A tensor that is carried into the next pass, such
    as a recurrent state or a term computed before the loop, leads back into the freed part. The
    finding points at where that tensor was made.
  help: >-
    compute it afresh for each backward pass, `.detach()` it if it is carried state, or add the
    losses and call `backward()` once
  command: gradcli run example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    - penalty = model.weight.square().sum()
      for _ in range(5):
    +     penalty = model.weight.square().sum()
          optimizer.zero_grad()
          (model(torch.randn(4, 8)).mean() + penalty).backward()
          optimizer.step()

hook-bypassed:
  severity: warning
  summary: "`.forward()` is called directly on a module that has hooks"
  explanation: >-
    Hooks run only when the module itself is called. Pruning, the older `weight_norm` and many
    libraries depend on them. The finding points at the call.
  help: >-
    call the module itself: `module(x)`
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      model.register_forward_hook(lambda module, args, out: out.tanh())
      for _ in range(5):
          optimizer.zero_grad()
    -     model.forward(torch.randn(4, 8)).mean().backward()
    +     model(torch.randn(4, 8)).mean().backward()
          optimizer.step()

no-gradient:
  severity: error
  summary: "a trainable parameter gets no gradient, and the cause is not known"
  explanation: >-
    Autograd left `.grad` as None and the trace does not show why. That happens inside
    TorchScript, compiled code and extensions, which gradcli cannot see into, and where a
    derivative does not depend on the parameter.
  help: >-
    run that part as plain Python to see inside it, or freeze what should not train
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
    -         self.energy = nn.Linear(8, 1)
    +         self.energy = nn.Linear(8, 1, bias=False)

          def forward(self, x):
              x = x.requires_grad_()
              energy = self.energy(self.enc(x).tanh()).sum()
              return torch.autograd.grad(energy, x, create_graph=True)[0]

backward-error:
  severity: error
  summary: "backward raised"
  explanation: >-
    The backward pass raised an error that has no code of its own. The finding gives torch's
    message and points at the op whose backward was running.
  help: >-
    read the error against the op at this line
  command: gradcli check example.py --input 4x8
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)
              self.head = nn.Linear(8, 2)

          def forward(self, x):
              h = self.enc(x)
    -         h.register_hook(lambda grad: grad.mean(0))
    +         h.register_hook(lambda grad: grad - grad.mean(0))
              return self.head(h)

batch-mixing:
  severity: error
  summary: "one sample reaches the output of another"
  explanation: >-
    Under `--expect independent=DIM`, gradcli changes one index of the input at a time and runs the
    model again, without dropout and with the statistics of batch normalizations held. The finding
    points at the op from which the change is no longer confined to that index.
  help: >-
    check which dimension this op works along
  command: gradcli check example.py --input 4x8 --expect independent=0
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.enc = nn.Linear(8, 8)

          def forward(self, x):
    -         return self.enc(x).softmax(0)
    +         return self.enc(x).softmax(1)

future-leak:
  severity: error
  summary: "a later position reaches the output of an earlier one"
  explanation: >-
    Under `--expect causal=DIM`, gradcli changes one position of the input at a time, and no earlier
    output may change. A model with such a leak trains to a low loss, and fails when it generates.
  help: >-
    let this op see only earlier positions, with a mask or by padding on the left
  command: gradcli check example.py --input 2x4x10 --expect causal=2
  example: |2
      class Net(nn.Module):
          def __init__(self):
              super().__init__()
              self.conv = nn.Conv1d(4, 4, 3, padding=2)

          def forward(self, x):
    -         return self.conv(x)[..., 1:-1]
    +         return self.conv(x)[..., :-2]

ranks-diverge:
  severity: error
  summary: "a replicated parameter differs between ranks"
  explanation: >-
    Each rank then trains a model of its own, and the checkpoint holds only one of them. A
    parameter counts as replicated if DDP wraps it, or if its whole model starts alike on every
    rank. One that becomes alike again, as under local SGD, is no finding. The ranks are compared
    when the job ends.
  help: >-
    look for state that differs by rank, as in an optimizer that only one of them has loaded

spike:
  severity: info
  summary: "the gradient norm jumps far above its recent level"
  explanation: >-
    A step's global gradient norm is over 10 times the median of the last 50 steps, and over 4
    times their highest. Under `run`, that step and an ordinary one are replayed on the same
    weights, after the script has ended. The finding points at the first op where the two differ, and
    names the samples that carry the difference.
    Many spikes are one finding, about the first, unless a later one has
    twice as many orders of magnitude.
  help: >-
    look at what this op is given in that step; clipping only limits the harm

not-learning:
  severity: info
  summary: "the loss is no better than with the predictions shuffled"
  explanation: >-
    In the last quarter of a run of at least 50 steps, giving the predictions to the wrong samples
    raises the loss by no more than 3%. So the model has learned nothing about its inputs, even if
    its loss has fallen. A plateau may yet end, so this is info unless you pass `--expect learns`.
  help: >-
    check that inputs and labels still belong together; `gradcli run --probe` narrows it down
  command: gradcli run --expect learns example.py
  example: |2
      torch.manual_seed(0)
      x = torch.randn(4000, 8)
      y = (x[:, 0] > 0).long()
    - x = x[torch.randperm(4000)]
      model = nn.Linear(8, 2)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for inputs, labels in zip(x.split(50), y.split(50)):
          optimizer.zero_grad()
          nn.functional.cross_entropy(model(inputs), labels).backward()
          optimizer.step()

learning-rate:
  severity: warning
  summary: "the updates are so large that the run fails, or it learns only at another rate"
  explanation: >-
    Early in the run, or after the rate has risen, the loss grows over several updates to 100 times
    its first value. Or an update changes a typical weight matrix by 30% of its norm, the loss jumps
    or the units die, and the model does not recover; 10% suffices if a layer then gives every
    sample nearly the same values. Under `--probe`, it is also reported if the
    run does not learn and another rate lowers the loss on held-out batches by 20%.
  help: >-
    try a rate 10 or 100 times lower, or warm it up
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Linear(8, 1)
    - optimizer = torch.optim.SGD(model.parameters(), lr=3.0)
    + optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
      for _ in range(12):
          optimizer.zero_grad()
          (model(torch.randn(64, 8)) - 1).square().mean().backward()
          optimizer.step()

data-scale:
  severity: warning
  summary: "the run fails, and its inputs or targets are far from unit scale"
  explanation: >-
    The loss has blown up, the network has died or the model has not learned. A layer is given data
    beyond 50 in magnitude or within a range of 0.02, with no normalization in or after it, or a
    regression has targets beyond 100. In a run that works, the scale is no finding.
  help: >-
    standardize the data
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
      for _ in range(12):
          pixels = 255 * torch.rand(64, 8)
    +     pixels = pixels / 255
          optimizer.zero_grad()
          (model(pixels) - 1).square().mean().backward()
          optimizer.step()

initialization:
  severity: warning
  summary: "the run fails, and its initial weights are the cause"
  explanation: >-
    The run has failed or learned badly. Before the first update, the last layer's output has a
    standard deviation above 10 and the loss is four times that of a constant; or that output
    differs between samples by less than 1e-5; or all units of a hidden layer are identical, and
    stay so.
  help: >-
    use PyTorch's default initialization, or one of `torch.nn.init` that suits the activation
  command: gradcli run --fail-on warning example.py
  example: |2
      torch.manual_seed(0)
      model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    - for parameter in model.parameters():
    -     nn.init.constant_(parameter, 0.1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
      for _ in range(60):
          x = torch.randn(64, 2)
          optimizer.zero_grad()
          nn.functional.mse_loss(model(x), x).backward()
          optimizer.step()

wrong-mode:
  severity: warning
  summary: "Dropout or BatchNorm is in the wrong mode"
  explanation: >-
    Training goes on in eval mode after a validation; a model is evaluated in train mode, or with a
    dropout that `eval()` does not reach; a frozen BatchNorm's
    running statistics keep changing; or BatchNorm trains on single samples. It is info
    where it may be intended. Monte Carlo dropout, teachers, samples of a GAN and layers that are put
    in eval mode one by one are left alone.
  help: >-
    call `eval()` before evaluating, and `train()` afterwards
  command: gradcli run --fail-on warning example.py
  example: |2
      model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 1))
      optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
      for epoch in range(2):
    +     model.train()
          for x in torch.randn(8, 16, 8):
              optimizer.zero_grad()
              model(x).square().mean().backward()
              optimizer.step()
          model.eval()
          with torch.no_grad():
              model(torch.randn(16, 8))

loss-argument:
  severity: warning
  summary: "a loss is given what it does not expect"
  explanation: >-
    `nll_loss` or `kl_div` gets values above 0, which are no log-probabilities; every label equals
    `ignore_index`; each label is the input token at its own position, and the loss collapses; or
    each is the token two places ahead, because the labels were shifted twice.
  help: >-
    compare the arguments with the loss function's documentation
  command: gradcli check example.py --input 16x8 --target 16:int64:0..3 --loss example.py:loss --fail-on warning
  example: |2
      def loss(output, target):
          return nn.functional.nll_loss(output, target)

    - model = nn.Sequential(nn.Linear(8, 3))
    + model = nn.Sequential(nn.Linear(8, 3), nn.LogSoftmax(dim=1))

unused-loss:
  severity: info
  summary: "a loss is computed with a graph, and never backpropagated"
  explanation: >-
    In each of the first steps, a loss function is applied to the model's results, and no backward
    pass starts from it. It may be only for a log. It is a warning if the script never calls
    `backward()` at all.
  help: >-
    add it to the loss that is backpropagated

uneven-accumulation:
  severity: info
  summary: "micro-batches or ranks each average over their own, unequal numbers of labels"
  explanation: >-
    A mean of means gives a label in a short batch more weight than one in a long batch, so the
    result differs from that of one large batch. It is reported if, in most steps, the numbers
    differ by 25% and nothing makes up for that.
  help: >-
    sum the losses, and divide by the number of labels in the whole step

repeated-data:
  severity: warning
  summary: "the same batch is trained on again and again, or by every rank"
  explanation: >-
    A DataLoader with several batches is started anew in every step, and gives the same first
    batch. Or the DataLoaders of all data-parallel ranks give the same batches. A batch that is
    fetched once and trained on many times is left alone.
  help: >-
    loop over the DataLoader
  command: gradcli run --fail-on warning example.py
  example: |2
      loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8)
      model = nn.Linear(8, 1)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    - for _ in range(8):
    -     x = next(iter(loader))
    + for x in loader:
          optimizer.zero_grad()
          model(x).square().mean().backward()
          optimizer.step()

stale-class:
  severity: warning
  summary: "in a notebook, the model is an instance of a class that has since been redefined"
  explanation: >-
    Rerunning the cell that defines a class makes a new class. A model that was built before keeps
    the old one, so an edit to `forward` does nothing. A class that was rerun unchanged is left
    alone.
  help: >-
    rerun the cell that builds the model, and then the one that creates the optimizer

unmatched-allow:
  severity: info
  summary: "an `allow` entry matches no finding"
  explanation: >-
    The entry is misspelt, or what it allowed has been fixed. Left in place, it could hide a
    later bug.
  help: >-
    correct the entry, or remove it
