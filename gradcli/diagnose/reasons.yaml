# The words of every finding. A cause names its reasons as GROUP.NAME, and wording.py fills them in.
# A reason may have `says` (the headline), `note`, `help` (or help by op) and `also` (other places).

ops:
  data: "`.data`"
  data=: assigning to `.data`
  Parameter: "`nn.Parameter()`"
  Variable: "`Variable()`"
  tensor: "`torch.tensor()`"
  as_tensor: "`torch.as_tensor()`"
  autograd.grad: "`torch.autograd.grad()`"
  checkpoint: a reentrant checkpoint
  no_grad: "`no_grad`"
  TorchScript: TorchScript
  torch.compile: compiled code
  __getitem__: indexing
  __setitem__: item assignment
  state_dict: "`state_dict()`"
  __deepcopy__: "`deepcopy()`"
  __array__: conversion to NumPy
  __bool__: a truth test
  __index__: use as an index
  __rdiv__: "`div`"
  __rsub__: "`sub`"
  __float__: conversion to `float`
  __int__: conversion to `int`
  "": an op that cannot be traced
  detach: "`.detach()`"
  item: "`.item()`"
  numpy: "`.numpy()`"
  tolist: "`.tolist()`"
  sample: "`.sample()`"
  <<:
    - {gt: &compares a comparison, lt: *compares, ge: *compares, le: *compares}
    - {eq: *compares, ne: *compares, __eq__: *compares}
    - {long: &casts an integer cast, int: *casts, short: *casts, byte: *casts, bool: *casts}

headlines:
  detached: &missing "{subjects:parameters} [gets|get] no gradient"
  no-grad: *missing
  non-differentiable: *missing
  unused: *missing
  dead-end: *missing
  no-gradient: *missing
  zero-gradient: "{subjects:parameters} [gets a gradient|get gradients] of exactly zero"
  non-finite: "{subjects:parameters} [gets a non-finite gradient|get non-finite gradients]"
  unregistered: "{subjects:parameters} [is|are] missing from `model.parameters()`"
  dead-term: a term of the loss gives no parameter a gradient
  cut-path: "{subjects:parameters} [loses a part of its|lose a part of their] gradient"
  batch-mixing: one sample of the batch reaches the output of another
  future-leak: a later position reaches the output of an earlier one
  in-place: a tensor that backward needs was overwritten
  graph-reused: backward reaches a graph that an earlier backward has freed
  wrong-backward: the backward of `{function}` is not the derivative of its forward
  not-in-optimizer: &omitted >-
    {subjects:parameters} [gets gradients but is|get gradients but are] never updated
  no-update: "{subjects:parameters} [gets gradients but never changes|get gradients but never change]"

cut:
  detached:
    note: "{op:bare} passes the values on to the loss, but cuts the autograd graph"
    help:
      detach: remove `.detach()`, or freeze {it:module} if it should not train
      data: use the tensor itself in place of `.data`
      data=: pass the tensor to the op, as in `F.linear(x, weight)`; `.data` is outside the graph
      _values: use `.values()`, which stays in the graph
      state_dict: use `dict(module.named_parameters())`; a state dict holds detached tensors
      __float__: keep it a tensor, with torch ops in place of `math` and `float()`
      __deepcopy__: use the original; a copy is a new leaf
      Parameter: use the computed tensor as it is; wrapping it makes a new leaf
      Variable: use the tensor as it is; `Variable` makes a new leaf
      autograd.grad: pass `create_graph=True`, so that the derivative can be differentiated
      tensor: &copy use the tensor as it is, or join several with `torch.stack` or `torch.cat`
      as_tensor: *copy
      new_tensor: *copy
      asarray: *copy
      item: &number keep it a tensor; autograd cannot follow a Python number
      tolist: *number
      all_gather: &gather >-
        put this rank's own tensor back among the gathered ones, or use
        `torch.distributed.nn.functional.all_gather`
      all_gather_single: *gather
      all_gather_into_tensor: *gather
  non-differentiable:
    note: the result of {op:bare} has no derivative
    help:
      sample: use `.rsample()`, or put `log_prob()` of the sample in the loss
      long: &round >-
        keep it a float; to round it, use a straight-through `x + (x.round() - x).detach()`
      int: *round
  no-grad:
    note: gradients are off where the forward pass uses {it:module}
    also: {computed: computed with gradients off}
  indices:
    note: only the indices from {op:bare} are used, and they have no derivative
  integers:
    note: "{op:bare} turns it into integers, which have no derivative"
    help: *round
  checkpoint:
    note: no input of this reentrant checkpoint requires a gradient, so backward skips it
    help: pass `use_reentrant=False` to the checkpoint
  closed-over:
    note: "{op:bare} runs with gradients off, and was not given {it:module} as a tensor argument"
    help: pass each such tensor to `apply`, and return its gradient from `backward`
  numpy:
    help: stay with torch ops, or wrap any NumPy code in an `autograd.Function`
  straight-through:
    help: a straight-through estimator is `x + (f(x) - x).detach()`
  passed-over:
    note: this straight-through estimator gives its gradient to the other operand alone
    help: train {it:module} with a loss of its own, as a codebook is, or update it without a gradient
  only-path:
    note: every path from {it:module} to the loss passes through this line
  other-paths:
    note: its other paths to the loss are cut too, at {others:places}

missing:
  output-ignored:
    note: this value is returned as `{output}`, which the loss does not read
    help: add `{output}` to the loss, or `allow` these parameters if that is intended
  dropped:
    note: the result of {op:bare} on this line never reaches the loss
  unused:
    note: the forward pass computes nothing from {it:module}
  unused-here:
    note: the forward pass computes nothing from {it:module}, created here
  refrozen:
    says: *missing
    note: "`requires_grad` was off while the forward pass read {it:module}"
    help: leave `requires_grad` on until after `backward()`
  unknown:
    note: the trace does not show why
  hidden:
    note: it may be read by compiled code or TorchScript, which cannot be traced
  out-of-sight:
    note: a part of the forward pass was not traced, as happens in another thread
    help: run the model in the main thread, without `DataParallel`, for the cause
  through:
    note: its path to the loss leads through {op:bare} on this line
    help:
      autograd.grad: a derivative does not depend on a constant term; freeze or remove such a bias
  through-function:
    help: check that function's backward with `--verify`
  left-out:
    note: "it is used only with {inputs:list}, which [inputs?is|are] left at None"
    help: add `--input {first}=SHAPE`
  not-chosen:
    note: whether it is used depends on {inputs:list}, which the inputs that gradcli chose do not set
    help: give real inputs with --batch to check it
  published:
    note: the library builds the model in this way, and only you can tell whether that matters
    help: freeze [it|them] if you train with DDP
  not-routed:
    note: no row of this batch was routed there, though some were to its siblings
    help: use a larger batch; if it stays idle in training, look at the router and its balancing
  larger-batch:
    says: "{subjects:parameters} [gets|get] no gradient from this batch"
    note: &larger a larger generated batch gave [it|them] one
    help: ""
  retried:
    says: "{subjects:parameters} [gets|get] no gradient in this pass"
    note:
      - a branch was skipped at random, and got its gradient on a retry
      - DDP waits for every gradient, so it must be told that some are skipped by design
    help: ""
  rare:
    says: "{subjects:parameters} [gets|get] no gradient in this run"
    note: its siblings are skipped in some steps, and this run was too short to tell
    help: ""
  after-one-step:
    note: "[it|they] trained for one step only"
  later:
    says: "{subjects:parameters} [gets|get] no gradient any more"
    note: "[it|they] trained until then; a schedule may do this on purpose"

graphless:
  noted:
    note: the loss has no graph at all, so `backward()` cannot run
  unknown:
    says: &graphless the loss has no graph, so `backward()` cannot run
  cut:
    says: *graphless
    note: its graph is cut at {op:bare}
  switched-off:
    says: *graphless
    note: gradients are still switched off
  frozen:
    help: unfreeze them before this backward

frozen:
  here:
    says: "{subjects:parameters} [is|are] frozen"
  all:
    note: no parameter is left to train
    help: set `requires_grad=True` on the parameters that should train
  later:
    note: "[it|they] trained until then; a schedule may do this on purpose"
  whole-optimizer:
    note: an optimizer holds only frozen parameters, so its steps change nothing
    also: {optimizer: that optimizer}
  tied:
    note: "`{tied[0]}` and `{tied[1]}` are the same tensor"

stray:
  computed:
    says: "{subjects:parameters} [is a computed tensor|are computed tensors], not a parameter"
    note: >-
      it is the result of {op:bare}, computed once, so it keeps no `.grad` and no optimizer can
      update it
  in-forward:
    note: "`{holder}` is created in the forward pass, after any optimizer was"
    help: create it in `__init__`; a lazy module such as `nn.LazyLinear` finds its own size
    also: &created {created: created here}
  tensor:
    note: "`{holder}` requires a gradient, but is not an `nn.Parameter`"
    help: wrap it in `nn.Parameter`, or in `nn.ParameterList` for several
    also: *created
  buffer:
    note: "`{holder}` is registered as a buffer, which no optimizer is given"
    help: assign it as an attribute, or use `register_parameter`
    also: *created
  container:
    note: "`{holder}` is a plain {container}, which modules do not look into"
    help: use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`
    also: *created
  rebuilt:
    says: &unheld "`model.parameters()` misses {number:parameters} that forward uses"
    note: this layer is built anew, with new random weights, in every forward pass
    help: &attribute create it in `__init__`, as an attribute of the model
  unheld:
    says: *unheld
    note: the forward pass uses this layer, and no module holds it
    help: *attribute

zero:
  unseen:
    note: the graph is not cut, and the op that zeroes the gradient was not seen
    help: ""
  chance:
    note: a random mask, as in stochastic depth, dropped this branch in this pass
    help: ""
  later:
    note: "[it|they] trained until then; a schedule may do this on purpose"
  all:
    note: every gradient is zero from here to the end of the run, so nothing learns any more
  fitted:
    note: the loss has reached zero, and has no gradient left to give
    help: ""
  larger-batch:
    note: *larger
    help: ""
  padding:
    note: every index that {op} looks up is its `padding_idx`, whose row gets no gradient
    help: check the indices, and that `padding_idx` is not a real one
  never-drawn:
    note: at {op}, a random mask was all zeros in each of {draws:,} draws
    help: check the probability or the threshold of that mask
    also: &origin {origin: the zeros come from here}
  shift:
    note: a shift that a later softmax, normalization or difference removes has no gradient
    help: ""
  starts:
    note: >-
      {zeros:parameters} [zeros?starts|start] at zero, which blocks the gradient only until the
      first updates
    help: ""
  factor-starts:
    note: a learned factor starts at zero, which blocks the gradient only until the first updates
    help: ""
  mutual:
    note: "{zeros:list} are all zero, and each one's gradient is a multiple of another"
    help: start all but one of the factors with random values
    also: *origin
  empty:
    note: "{op} works on an empty tensor"
    help: use a batch that exercises this branch
    also: *origin
  named-operand:
    note: at {op}, {zeros:list} is all zeros, and so is the gradient that passes through
    help: &operand give that operand values other than zero
    also: *origin
  operand:
    note: at {op}, its other operand is all zeros, and so is the gradient that passes through
    help: *operand
    also: *origin
  one-class:
    note: "{op} over a dimension of size 1 (in {shape:shape}) is constant"
    help: check `dim`, and that there is more than one class or key
  cancels:
    note: the gradients that {op} passes back cancel out exactly
    help: check for a value that is subtracted from itself, or normalized over one element
  step:
    note: the derivative of {op} is zero everywhere
    help: use a straight-through estimator, `x + (f(x) - x).detach()`, as the last op
  flat-at:
    note: "{op} is flat here: its input is {low:.3g}"
    help: &slope bring the input to where {op:bare} has a slope, or use an op that keeps one
  flat-between:
    note: "{op} is flat here: its input lies between {low:.3g} and {high:.3g}"
    help: *slope
  times-zero:
    note: "{op} multiplies by the number 0"
    help: check how that factor is computed
  dropout:
    note: "{op} drops every element, at a `p` of {rate:g}"
    help: "`p` is the share to drop, not the share to keep"
  left-out:
    note: "{op} leaves out every element that comes from these parameters"
    help: check its indices or its mask, or use a batch that exercises this part
  other:
    note: "{op} receives a gradient, and passes only zeros on to these parameters"
    help: check that the result of this op changes with what they produce

nonfinite:
  loss:
    says: the loss is {loss}
  loss-and-gradients:
    says: >-
      the loss is {loss}, and {subjects:parameters}
      [gets a non-finite gradient|get non-finite gradients]
  weights:
    says: "{subjects:parameters} [holds|hold] NaN at the end of the run"
    note: no gradient was NaN, so it came from an update or from code that was not watched
    help: check the optimizer's `eps` and the weights' dtype, and code that writes to the weights
  unseen:
    note: the op that first gave this value was not traced
    help: ""
  elsewhere:
    note: this pass made [it|them] finite; the rest came from another rank, a hook or an earlier pass
    help: ""
  sum:
    note: finite gradients overflow where they add up
    help: scale the loss or weights down
  input:
    note: the input `{name}` already holds {summary}
    help: &clean clean it before it is used
    also: &reader {reader: first read here}
  weight:
    note: the weight `{name}` already holds {summary}
    help: *clean
    also: *reader
  older:
    note: this tensor already holds {summary}
    help: *clean
    also: *reader
  data:
    note: the data that goes into {layer} already holds {summary}
    help: clean the data, or leave these samples out
    also: *reader
  lead-up:
    note: >-
      in the {number} steps before, the loss was {losses:numbers} and the gradient norm
      {norms:numbers}
  no-alignment:
    note: an input is too short for its target, which needs a frame per label and between repeats
    help: leave such samples out, or downsample less; `zero_infinity=True` drops their gradients
  update:
    help: check this optimizer's learning rate and `eps`
  half-update:
    help: keep the weights in float32; in float16, an `eps` such as Adam's rounds to 0
  forward:
    note: "it first appears in the forward pass: {op} gives {summary}"
  backward:
    note: "it first appears in the backward pass: the derivative of {op} gives {summary}"
  hazard:
    note: "{hazard}"
  placeholder:
    help: keep masked and unwritten entries out of the loss, or fill them with a finite number
  masked-row:
    note: a whole row is masked with -inf
    help: leave each row one unmasked entry
  mask:
    note: its operand holds Inf from a mask, and 0 * Inf and Inf - Inf are NaN
    help: mask with a large finite number, or leave the masked entries out of this op
  empty:
    note: its operand is empty
    help: handle the case in which nothing is selected
  one-element:
    note: it is taken over one element (of a {shape:shape} tensor)
    help: pass `correction=0`, or make sure that there are at least two elements
  all-ignored:
    note: with every label ignored, the mean is taken over nothing
    help: check that some targets differ from `ignore_index`
  overflow:
    note: its operands are finite, and reach {largest:.3g} in magnitude
    help: scale the operands down or use a wider dtype; if they grew, lower the learning rate
  hidden:
    note: a later op, such as `torch.where`, hides it from the loss but not from backward
    help: keep this op's operand in range, even where its result is discarded
  nan-operand:
    note: "its operand holds NaN, and masking the result is too late: 0 * NaN is NaN"
    help: replace or drop the NaN entries before this op
  inf-operand:
    note: its operand holds Inf from a mask, and 0 * Inf is NaN
    help: apply the mask after this op, or mask with a large finite number
  no-slope:
    note: "{op:bare} is 0 in {result.zeros:,} of {result.size:,} elements, where it has no slope"
  spectrum:
    note: this derivative divides by the gaps between eigenvalues or singular values
    help: make those values distinct, or use the values without the vectors
  large-gradient:
    note: the gradient that it received is finite, and reaches {largest:.3g} in magnitude
  scaler:
    note: "{skipped} steps in a row overflowed, and a lower loss scale did not help"
  discarded:
    note: the script discarded this pass, no weight was trained with it, and later passes are finite

spike:
  jump:
    says: the gradient norm jumps to {norm:.3g}, {ratio:.3g} times its recent level
  data:
    note: >-
      it starts with the data that {op} reads, {module}: that reaches {peak:.3g}, against
      {before:.3g} in an ordinary step
    help: look at this batch for an outlier, a marker for a missing value or another unit
  forward:
    note: "it starts {module}: {op} gives up to {peak:.3g}, against {before:.3g} in an ordinary step"
  backward:
    note: >-
      it starts in backward, {module}: the derivative of {op} gives up to {peak:.3g}, against
      {before:.3g} in an ordinary step
  weights:
    note: the batch of the step before now gives as much, so it is the weights that have changed
    help: look at the last update and its learning rate; the gradient is largest in `{top}`
  unplaced:
    note: no single op was seen to start it; the gradient is largest in `{top}`
  unseen:
    note: where it starts was not seen
  stays:
    note: it stays that high in the steps after
  many:
    note: it jumps {times:,} times in all, as high as {high:.3g}, at steps {steps}

raised:
  unplaced:
    says: backward raised an error
    note: &error "{error}"
  at-op:
    says: the backward of {op} raised
    note: *error
  no-derivative:
    says: "{op} has no derivative"
    note: *error
  write-unseen:
    note: "the write was not seen; torch says: {error}"
  write:
    note: "{writer} writes in place to a tensor that {op} had saved"
    also: {saver: saved here}
  by-update:
    note: the graph was built before this update, and differentiated after it
    help: run `backward()` before the update, or recompute or `.detach()` the older value
  by-max-norm:
    help: "`max_norm` rescales the weight in place; use a `.clone()` of it elsewhere"
  carrier-unseen:
    note: the tensor that leads back into that graph was not seen
  carried:
    note: a tensor from this line was part of an earlier backward pass, and is part of this one
    also: {user: used again here, backward: backward fails here}

broadcast:
  pairs:
    says: shapes {a:shape} and {b:shape} broadcast to {full:shape} in the loss
    note: "{op:bare} pairs each sample of one with every sample of the other"

custom:
  differs:
    note: >-
      for `{argument}`, along a random direction, backward gives {analytic} and finite differences
      give {numeric:.4g}
  others:
    note: it is wrong for {others:list} too
  meant:
    note: it looks like a {intent} backward, which differs on purpose
    help: ""

tampered:
  hook:
    says: a hook changes the gradient of {subjects:parameters}
    note: what it returns, or writes in place, is neither the gradient nor a scaled or clipped one
    help: a hook that only looks must return None, and leave its argument as it is
  write:
    says: a tensor that backward needs was overwritten, unnoticed by autograd
    note: a write through `.data` or `.detach()` escapes torch's check, so backward read new numbers
    help: let the op read a `.clone()`, or write after `backward()`
    also: {saver: saved here}
  recomputation:
    says: this checkpoint computes something else when backward runs it again
    note: the gradient belongs to the second result, and the loss to the first
    help: >-
      keep `preserve_rng_state=True`, and pass in whatever changes before backward, such as a loop's
      variable
  unplaced:
    says: the gradient is not the derivative of the loss
    note:
      - along a random direction, autograd gives {analytic:.6g} and finite differences {numeric:.6g}
      - the code that makes them differ was not seen
    help: look at custom ops, at hooks from before the pass, and at writes through NumPy

term:
  dead:
    note: the term adds to the loss's value, but trains nothing
  itself:
    says: a term of the loss compares a value with itself
    note: both operands of {op:bare} are computed alike, so it is the same for any weights
    help: check which two values it should compare
  constant:
    says: a term of the loss is the same for any weights
    note: a softmax adds up to 1, so {op:bare} over all of it is a constant
    help: reduce over the batch alone, and apply what is not linear before the last sum

path:
  partial:
    note: other paths still give a gradient, which looks plausible but is incomplete
  sample:
    note: "{op:bare} is not differentiable, and the loss has no `log_prob()` of the sample"
    help: use `.rsample()` or `mean + std * torch.randn_like(mean)`, or put `log_prob()` in the loss
  meant:
    says: "{op:bare} stops a part of the gradient of {subjects:parameters}"
    help: ""
  hook:
    says: a hook scales, clips or masks the gradient of {subjects:parameters}
    help: ""

activation:
  twice:
    says: "{op} goes into a loss that applies its own"
    note: >-
      {second} takes logits, and gets numbers between 0 and 1, so the model can never be
      confident and its gradients stay small
    also: {loss: applied again here}

scale:
  exploding:
    says: "{subjects:parameters} [gets a huge gradient|get huge gradients]"
    note: the RMS gradient of `{peak}` is {high:.1e}
  few-values:
    note: a batch normalization sees only {fewest} values, which inflates gradients
    help: use a larger input or batch
  vanishing:
    says: "{subjects:parameters} [gets a vanishing gradient|get vanishing gradients]"
    note: >-
      over {layers} layers the RMS gradient falls from {high:.1e} at `{peak}` to {low:.1e} at
      `{first}`
  through-time:
    note: it fades over the steps of a recurrent layer
    help: feed this result in at every step, or shorten the sequence
  untrained-norm:
    note: in eval mode, a batch normalization that was never trained does not normalize
    help: use train mode, or load trained weights

omitted:
  in-forward:
    says: *omitted
    note: it is created in the forward pass, after the optimizer was
    help: create it in `__init__`; lazy modules such as `nn.LazyLinear` infer their size
  by-hand:
    note: the script updates other parameters by hand, and not these
  too-late:
    note: it was created here, after the optimizer had taken its parameters
    help: create it before the optimizer, and only change it in place after that
    also: {assigned: assigned here}
  duplicate:
    note: this optimizer holds only parameters that an earlier one has too
  only-frozen:
    note: this optimizer holds only frozen parameters, and none of these
  earlier-model:
    note: the optimizer holds other tensors of these shapes, as from an earlier model or a copy
    help: create the optimizer from this model's parameters, after the model is built and loaded
  left-out:
    note: "[it is|they are] missing from this optimizer[optimizers?|, and from every other]"
  fixed:
    note: its model is in eval mode, and seems to serve as a fixed function
    help: "`requires_grad_(False)` would save the work"

notebook:
  rerun:
    note: the model was built again, as when its cell is rerun, and the optimizer was not
    help: rerun the cell that creates the optimizer, or create it in the same cell as the model
  redefined:
    says: the model is an instance of an older definition of `{name}`
    note: this method was changed after the model was built, so the change has no effect
    help: rerun the cell that builds the model, and then the one that creates the optimizer

stale:
  added:
    says: "{subjects:parameters} [is|are] updated with gradients that were already applied"
    note: this backward adds to a `.grad` that has not been cleared since the last update
    also: {update: applied here}
  twice:
    says: "{subjects:parameters} [is|are] stepped twice with one gradient"
    note: an update has applied it already, and no backward pass has run since
    help: step once for each gradient, and give each parameter to one optimizer
  listed-twice:
    says: "{subjects:parameters} [is|are] stepped twice with one gradient"
    note: this optimizer lists [it|them] twice, as happens when two modules share a layer
    help: list each parameter once, as `nn.ModuleList([a, b]).parameters()` does
  by-hand:
    help: set each `.grad` to None, or call `.grad.zero_()`, after the update

cleared:
  before-update:
    says: "{subjects:parameters} [loses its gradient|lose their gradients] before the update"
    note: the gradients are cleared after `backward()`, so `step()` has nothing to apply
    also: {update: the update}
  whole-pass:
    says: "{subjects:parameters} [loses|lose] the gradients of a whole backward pass"
    note: pass after pass, gradients are cleared here before any update has used them
    also: {backward: computed here}

order:
  clip-early:
    says: this clip runs when there are no gradients
    note: they have been cleared, and the update gets the next ones unclipped
    help: move it between `backward()` and `step()`
  clip-late:
    says: this clip acts on gradients that were already applied
    help: clip the parameters that are about to be stepped, between `backward()` and `step()`
  clip-nothing:
    says: this clip is given no parameters
    note: an iterator is empty once something else, such as the optimizer, has gone through it
    help: keep the parameters in a list
  clip-dropped:
    says: this clip acts on gradients that no update then uses
    help: clip the parameters that the next `step()` updates
  clip-summed:
    says: this clip acts on a sum of gradients that is not complete
    note: a later backward adds to them, so the early micro-batches are shrunk several times
    help: clip once, just before `step()`
  clip-scaled:
    says: this clip acts on gradients that are still scaled
    note: they carry the GradScaler's factor of {scale:g}, and are divided by it after the clip
    help: call `scaler.unscale_(optimizer)` first
  clip-zero:
    says: this clip makes every gradient zero
    note: a limit of 0 does not switch clipping off
    help: skip the call when no limit is wanted
  rebuilt:
    says: a new optimizer is made for every step
    note: "{name} keeps state between steps, and each one loses it after a single update"
    help: make it once, before the loop
  seeded:
    says: this backward is given the loss itself as its `gradient` argument
    note: its argument multiplies every gradient by the loss
    help: call `backward()` with no argument, on a scalar

unintended:
  frozen:
    says: "{subjects:parameters} [is frozen and still moves|are frozen and still move]"
    note: a `.grad` of zeros is left, so the optimizer goes on with its momentum and weight decay
    help: set `.grad` to None as you freeze
    also: {update: moved here}
  masked:
    says: "{subjects:parameters} [moves where its gradient is|move where their gradients are] masked"
    note: the optimizer changes {elements:,} weights whose gradient is set to zero, as weight decay does
    help: give [it|them] a group with `weight_decay=0`, or copy those weights back after each step
  zeroed:
    says: "{subjects:parameters} [moves though its gradient is|move though their gradients are] zeroed"
    note: an optimizer applies weight decay to a `.grad` of zeros, and skips one that is None
    help: call `.requires_grad_(False)`, or set `.grad` to None
  module:
    says: &vain "this freezes nothing: {subjects:parameters} still [trains|train]"
    note: on a module, `{attribute}` is a plain attribute that torch never reads
    help: call `.requires_grad_(False)`
  misspelt:
    says: *vain
    note: "`{attribute}` is a new attribute that torch never reads"
    help: write `requires_grad = False`
  leftover:
    says: "{subjects:parameters} [is|are] also updated by another optimizer's loss"
    note: what this backward leaves in `.grad` is not cleared before [its|their] own backward
    help: call `zero_grad()` just before each optimizer's own backward
    also: {own: "added to here"}

retained:
  chained:
    note: &alive the graphs of {steps} steps are alive, and each step adds one
    says: this chains the graph of each step to the next
    help: call `.item()` or `.detach()` on the tensor before carrying it over
  collected:
    says: this keeps the graphs of finished steps alive
    note: *alive

leak:
  reaches:
    note:
      - a change at index {index} of the input's dimension {dim} changes the output at {reached}
      - from {op} on, that change spreads to other indices
  mask:
    note: its mask lets it through
    help: hide every later position, and none other, as `triu(diagonal=1)` does
    also: {mask: the mask}
  reshape:
    note: it turns {before:shape} into {after:shape}, and keeps the order of the elements
    help: "`transpose` or `permute` the dimensions into their new order first"
  time-major:
    help: this op takes time first, and the batch second; pass `batch_first=True`, or transpose

ranks:
  apart:
    says: "{subjects:parameters} [differs|differ] between ranks"
    note: by step {step}, by up to {share:.1e} of a weight's norm
  between:
    note: they were last seen equal as step {before} began
  from-the-start:
    note: they differ before the first update; DDP copies rank 0's weights only as it wraps a model
    help: load or initialize the weights before wrapping, or equally on every rank
  only-some:
    note: this {kind} runs only on {ranks}
    help: run it on every rank, and keep only the logging to one
  limit:
    note: this clip has another limit on each rank
    help: use one limit on every rank
  rate:
    note: the ranks update at different learning rates
    help: give every rank one rate, and step a scheduler on a metric that is reduced over all
  replaced:
    note: they were put into the model after DDP had wrapped it, so it does not average their gradients
    help: do this before wrapping, or copy the numbers into the parameters that are there
  unfrozen:
    note: they were frozen when DDP wrapped the model here, so it does not average their gradients
    help: wrap the model again after unfreezing them
  converted:
    note: the model was moved or cast after DDP wrapped it here, which lost DDP's gradient hooks
    help: call `.to()`, `.double()` and the like before wrapping the model
  outside:
    note: they start equal on every rank, and no DDP wrapper holds them
    help: wrap them with the model, or average their gradients with `all_reduce`
  never-averaged:
    note: they start equal, no DDP wraps them, and each rank applies its own gradients here
    help: wrap the model in DDP, or `all_reduce` each `.grad` itself, in place, before the update
  bypass:
    note: this forward pass bypasses the DDP wrapper, so its gradients are not averaged
    help: call the wrapper itself, and compute the rest in the model's `forward`
  no-sync:
    note: this pass runs under `no_sync`, and is the last before the update
    help: run the forward and backward pass just before `step()` outside `no_sync`
  edit:
    note: this changes the gradients after they were averaged
    help: change them equally on every rank, or before they are averaged, in a hook
  write:
    note: this writes to the weights outside the optimizer
    help: write the same on every rank, or broadcast the weights afterwards
  unknown:
    note: every rank was seen to do the same; the cause of the difference was not seen

input:
  cut:
    help: do not cut the graph at this line, so that the outputs depend on the tensor
  asked:
    also: {asked: asked for here}
    says: "{subjects:parameters} gets no gradient from `autograd.grad`"
  unused:
    note: the outputs were not computed from this very tensor
    help: ask about the tensor that went into the computation, not a slice or a copy made later
  unwanted:
    note: it does not require a gradient
    help: call `.requires_grad_()` on it before it is used
  non-finite:
    note: "`autograd.grad` returned NaN or Inf; the op that made it was not traced"
    help: look for a root, a norm or a division at 0; `gradcli inspect --watch` on the input names it
  in-place-of-backward:
    says: the optimizer steps, and no parameter ever has a gradient
    note: "`autograd.grad` returns the gradients that it is asked for, and fills no `.grad`"
    help: call `backward()` on the loss

learning:
  none:
    says: the model predicts no better than if it ignored its inputs
  data:
    note: "{ranges}"
  dead:
    note: >-
      at step {look}, {activation} after the layer `{after}` gives zero for every sample in {idle_share:.0%}
      of its units
  saturated:
    note: at step {look}, {idle_share:.0%} of the values of {activation} after the layer `{after}` are saturated
  effect:
    help: this follows from the `{because}` finding above; fix that first
  possible-effect:
    help: fix the `{because}` finding first, since it may be the cause
  inputs:
    says: the inputs are far from unit scale, and the model does not learn well
    note: the first layer to read them gets values between {low:.3g} and {high:.3g}, and nothing normalizes them
    help: subtract each feature's mean and divide by its standard deviation
  targets:
    says: the targets are far from unit scale, and the model does not learn well
    note: &targets the loss is given targets between {least:.3g} and {most:.3g}
    help: standardize the targets, and undo that on the predictions
  targets-too:
    note: *targets
    help: standardize both the inputs and the targets
  identical:
    says: the {units} units of `{layer}` start identical, and stay so
    note: they get the same gradient, and at step {look} they still compute the same values
    help: initialize the weights at random, as PyTorch does by default
  large-start:
    says: the activations explode before the first update
    note: "from layer to layer up to `{layer}`, their standard deviation is {spreads:numbers}"
    help: &by-fan-in >-
      scale the weights by their number of inputs, as `nn.init.kaiming_normal_` and the default do
  small-start:
    says: the activations vanish before the first update
    note: "from layer to layer up to `{layer}`, they differ between samples by {spreads:numbers}"
    help: *by-fan-in
  rate:
    says: the learning rate of {rate:.3g} is too high
  step-size:
    says: the updates are too large
  diverges:
    note: "from step {first} to step {last}, the updates take the loss through {losses:numbers}"
  sweep:
    note: the rate grows by a constant factor in each step, as it does in a range test
  large-updates:
    note:
      - the update of step {moved} changes a typical weight matrix by {ratio:.0%} of its norm
      - the loss rose from {start:.3g} to {peak:.3g}, and the model has not recovered
  probed:
    says: the run does not learn at a learning rate of {rate:.3g}, and does at {better:.3g}
    note: >-
      from the same initial weights, the loss on held-out batches reaches {loss:.3g} and
      {better_loss:.3g}
    help: try a rate near {better:.3g}

mode:
  left-in-eval:
    says: training goes on in eval mode after this call
    note: "{kinds} stayed in eval mode while the weights were updated: {layers:list}"
    help: call `train()` on the model after the validation
    also: {call: the model is trained here}
  evaluated-in-train:
    says: the model is evaluated with {kinds} in train mode
    note: "gradients are off for this call, and these layers are in train mode: {layers:list}"
    help: call `eval()` on the model before it is evaluated, and `train()` afterwards
  dropout-stays-on:
    says: this dropout stays on in eval mode
    note: it is no submodule of the model, so `eval()` does not reach it
    help: pass `training=self.training` to `F.dropout`, or create `nn.Dropout` in `__init__`
    also: {call: the model is evaluated here}
  drifts:
    says: the running statistics of a frozen BatchNorm keep changing
    note: "`requires_grad=False` does not stop them in train mode: {layers:list}"
    help: call `eval()` on the frozen part, again after each `train()` of the whole model
  undone:
    note: this call undoes an earlier `eval()` of the frozen part
  single-samples:
    says: BatchNorm is trained on batches of one sample
    note: it normalizes each sample by itself in training, and by running averages in eval mode
    help: use larger batches, or GroupNorm
  may-be-meant:
    note: &meant this may be intended, and only you can tell

labels:
  not-log:
    says: "{op:bare} is given values that are not log-probabilities"
  probabilities:
    note: they lie between {low:.3g} and {high:.3g}, as probabilities do
    help: use `log_softmax` in place of `softmax`
  scores:
    note: they lie between {low:.3g} and {high:.3g}, and no log-probability is above 0
    help: apply `log_softmax` first
  ignored:
    says: every label is ignored
    note: in each of {passes} passes that were read, all labels equal `ignore_index`
    help: check the masking, and that truncation does not cut off the part that has the labels
  unshifted:
    says: the label at each position is the input token itself
    note: the model has only to copy its input, and the loss fell from {first:.3g} to {last:.3g}
    help: shift the labels by one, so that each position predicts the next token
  shifted-twice:
    says: the labels are shifted twice
    note: each position is asked for the token two places ahead, and none for the next one
    help: shift them once; a model that computes its own loss usually shifts them by itself
  uneven:
    says: each batch averages over its own labels, and their numbers differ
    note: >-
      one has {fewest:.0f} and another {most:.0f}, so a label of the first counts {times:.3g} times
      as much
    help: use `reduction="sum"`, and divide by the number of labels in the whole step
  ranks:
    note: those batches are of different ranks, whose gradients are averaged
  unused:
    says: this loss is computed with a graph, and never backpropagated
    note: no backward pass starts from {op:bare}, or from anything made of it
    help: add it to the loss, or compute it under `torch.no_grad()` if it is only logged
  no-backward:
    says: a loss is computed, and nothing calls `backward()`
    note: "{op:bare} builds a graph again and again, and no weight ever gets a gradient"
    help: call `backward()` on the loss and `step()` on an optimizer

data:
  restarted:
    says: every step trains on the same batch
    note: this line starts the DataLoader anew each time, and takes its first batch
    help: loop over the DataLoader, or create its iterator once, before the loop
  ranks:
    says: all {ranks} ranks train on the same batches
    note: their first {batches} batches are equal, so the extra ranks add nothing
    help: give the DataLoader a `DistributedSampler`
  may-be-meant:
    note: *meant

expect:
  broken:
    note: this breaks `--expect {expectation}`
  moves:
    says: "{subjects:parameters} [is|are] updated"
    help: &freeze call `.requires_grad_(False)` on [it|them], and look for a line that undoes that
  gets-gradient:
    says: "{subjects:parameters} [is|are] not frozen"
    help: *freeze
  still:
    says: "{subjects:parameters} never [moves|move]"
    help: give [it|them] to an optimizer, at a rate that changes the weights
  rounded:
    says: "{subjects:parameters} never [moves|move]"
    note: the optimizer steps [it|them], but each update is lost to rounding
    help: raise the learning rate, or train for more steps

unmoved:
  nothing-writes:
    note: nothing changes the weights after this backward
    help: update them in place, under `torch.no_grad()`
  never-stepped:
    note: this optimizer's `step()` is never called
    help: call it after `backward()`
  scheduler:
    note: the learning rate is 0, and this scheduler has not raised it
    help: call `scheduler.step()` after `optimizer.step()`
  collapsed:
    says: the learning rate falls to almost zero in the first half of the run
    note: >-
      it is below a thousandth of its peak of {peak:g} for good after {before:,} of {updates:,}
      updates, and ends at {rate:.3g}
    help: if the schedule counts epochs, call `scheduler.step()` once per epoch and not per batch
    also: {scheduler: the schedule}
  rate-zero:
    note: at each update, this optimizer's learning rate is 0
    help: check its `lr`, and any code that writes to `param_groups`
  rounded:
    note: at a learning rate of {rate:g}, {dtype} rounds each update away
    help: keep the weights in float32, and use autocast for speed
  rate-low:
    note: at a learning rate of {rate:g}, no update changes any weight
    help: raise the learning rate

read:
  not-a-leaf:
    says: "`.grad` of {name} is None: it is not a leaf"
    note: it is the result of {op:bare}, and PyTorch keeps `.grad` only for leaves
    also: &needed {reader: needed here}
  retained:
    says: "`.grad` of {name} is None despite `retain_grad()`"
    also: *needed
  too-early:
    note: no backward pass had run through it when it was needed
  flowed:
    note: a gradient did flow through it
  retained-late:
    note: a gradient did flow through it, before `retain_grad()` was called
  off-the-path:
    note: "no gradient flowed through it: {why}"
  retain:
    help: call `.retain_grad()` on it before `backward()`, or see it with `--watch`
  wait:
    help: read it after `backward()`
  read-another:
    help: read the gradient of a tensor that the loss is computed from
  update-in-place:
    help: update it in place, under `torch.no_grad()`

hooks:
  bypassed:
    says: calling `.forward()` skips the hooks of this {module}

run:
  gone:
    note: the problem was gone by step {gone}
    help: ""
  untraced:
    help: this step was not traced; for the cause, {rerun}
  captured:
    help: >-
      gradcli has captured this step, and will replay it to find the line when the run ends; to get
      the line sooner, {now}
  too-large:
    note: "the step cannot be replayed after its update: {obstacle}"
    help: for the line of a NaN, run with --fail-fast, which needs no copy; or else {rerun}
  not-replayed:
    note: "a replay did not show it: {obstacle}"
  allowed:
    note: "allowed: {allowance}"
  unmatched-allow:
    says: the `allow` entry {allowance} matches no finding
