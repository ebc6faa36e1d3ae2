"""From a model's output to what backward starts from."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradcli.errors import GradcliError, listing, shape_text, suggest
from gradcli.load.tensors import Maker, generator
from gradcli.load.usercode import resolve, users_errors
from gradcli.runtime import private, pytree
from gradcli.spec.model import Spec

CRITERIA: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": lambda output, target: F.mse_loss(output, target.to(output.dtype)),
    "l1": lambda output, target: F.l1_loss(output, target.to(output.dtype)),
    "bce": lambda output, target: F.binary_cross_entropy_with_logits(
        output, target.to(output.dtype)
    ),
    "cross_entropy": lambda output, target: _cross_entropy(output, target),
}


@dataclass
class Objective:
    """The tensors that backward starts from, with a description of the loss."""

    roots: list[Tensor]
    description: str
    vectors: list[Tensor] | None = None  # of a vector-Jacobian product, which has no loss
    projected: bool = False  # made up from the outputs, in place of a real loss
    reads_target: bool = False
    from_number: bool = False  # the loss function returned no tensor, so there is no graph


@dataclass
class Loss:
    """The loss that a spec asks for, as a function from a model's output to an `Objective`."""

    spec: Spec
    function: Callable[..., Any] | None = None
    vector: Any = None

    @property
    def takes_batch(self) -> bool:
        """Its second argument is named so."""
        with suppress(TypeError, ValueError):
            function = getattr(self.function, "forward", self.function)
            return list(inspect.signature(function).parameters)[1:2] == ["batch"]  # type: ignore[arg-type]
        return False

    def __call__(self, output: Any, target: Any) -> Objective:
        spec = self.spec
        output = select(output, spec.output)
        if self.function:
            return _custom(self.function, spec.loss, output, target)
        output = pytree.opened(output)
        parts = {name: t for name, t in pytree.tensors(output, "output") if pytree.is_floating(t)}
        if self.vector is not None:
            return _product(parts, self.vector)
        if spec.loss in CRITERIA:
            return _criterion(spec.loss, parts, target)
        if spec.loss == "auto" and (own := _own_loss(output)):
            return own
        # Integer outputs alone make a loss with no graph, which is a finding.
        tensors = list(parts.values()) or [tensor for _, tensor in pytree.tensors(output)]
        if not tensors:
            raise GradcliError(
                f"the model returns no tensor, but {pytree.sketch(output)}",
                "return a tensor from `forward`, or pick one out with --output or --loss",
            )
        tensors = [_real(tensor) for tensor in tensors]
        if spec.loss == "auto":
            random = generator(spec.seed, "projection")
            terms = [_projected(tensor, random) for tensor in tensors]
            of = "the output" if len(terms) == 1 else f"{len(terms)} outputs"
            return Objective([_added(terms)], f"auto: a random projection of {of}", projected=True)
        total = _added([getattr(tensor, spec.loss)() for tensor in tensors])
        return Objective([total], spec.loss, projected=True)


def load_loss(spec: Spec, device: torch.device) -> Loss:
    if spec.grad_output is not None:
        return Loss(spec, vector=Maker(spec.seed, "grad_output", device).make(spec.grad_output))
    if ":" not in spec.loss and not spec.loss.endswith(".py"):
        return Loss(spec)
    function = resolve(spec.loss)
    if isinstance(function, type):
        with users_errors(f"building `{spec.loss}`"):
            function = function()
    if not callable(function):
        raise GradcliError(
            f"`{spec.loss}` is not a function", "name one of (output) or (output, target)"
        )
    return Loss(spec, function.to(device) if isinstance(function, nn.Module) else function)


def select(output: Any, path: str | None) -> Any:
    """The part of the output at an index, a key or a dotted path."""
    keys = (path or "output").removeprefix("output.")
    whole = keys in pytree.parts(output)  # a key may itself hold a dot
    for key in [keys] if path and whole else keys.split(".") if keys != "output" else ():
        parts = pytree.parts(output)
        if key in parts:
            output = parts[key]
        elif key.lstrip("-").isdigit() and -len(parts) <= int(key) < len(parts):
            output = list(parts.values())[int(key)]
        elif not isinstance(output, Tensor) and isinstance(getattr(output, key, None), Tensor):
            output = getattr(output, key)
        else:
            help = suggest(key, parts) or "leave `output` out"
            raise GradcliError(f"the output has no `{key}`; it is {pytree.sketch(output)}", help)
    return output


def _added(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _projected(tensor: Tensor, random: torch.Generator) -> Tensor:
    """A plain sum would give no gradient through a softmax or a final normalisation."""
    if private.has_no_data(tensor):
        return tensor.sum()
    with private.unobserved():
        weights = torch.randn(tensor.shape, generator=random).to(tensor)
        masked = tensor.detach() == -math.inf
        masked &= ~masked.all()
        any_masked = not masked.is_cpu or bool(masked.any())  # a device is not waited for
    # Logits masked with -inf are healthy, and a real loss would not read them.
    return ((tensor.masked_fill(masked, 0) if any_masked else tensor) * weights).sum()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0 and value.is_floating_point()


def _own_loss(output: Any) -> Objective | None:
    if _is_scalar(output):
        return Objective([output], "auto: the model's own scalar output")
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor) and loss.is_floating_point():
        return Objective([loss.mean() if loss.dim() else loss], "auto: the model's own `loss`")
    if isinstance(output, Mapping) and output and all(map(_is_scalar, output.values())):
        return Objective(
            [_added(list(output.values()))],
            f"auto: the sum of the model's own {len(output)} losses",
        )
    return None


def _custom(function: Callable[..., Any], name: str, output: Any, target: Any) -> Objective:
    def accepts(*arguments: Any) -> bool:
        try:
            inspect.signature(getattr(function, "forward", function)).bind(*arguments)
        except TypeError:
            return False
        except ValueError:  # a builtin with no signature
            pass
        return True

    with_target = target is not None and accepts(output, target)
    if not with_target and not accepts(output):
        raise GradcliError(
            f"the loss `{name}` takes more than the output"
            + (", and no target is given" if target is None else ""),
            "a loss takes (output), (output, target) or (output, batch); "
            "pass a target with --target SHAPE",
        )
    with users_errors(f"the loss `{name}`"):
        loss = function(output, target) if with_target else function(output)
    if isinstance(loss, numbers.Real | numpy.ndarray) and numpy.asarray(loss).size == 1:
        return Objective([torch.tensor(loss)], name, reads_target=with_target, from_number=True)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.is_complex():
        raise GradcliError(
            f"the loss `{name}` returns {pytree.sketch(loss)}, not one real number",
            "reduce it, as with `.mean()`",
        )
    return Objective([loss], name, reads_target=with_target)


def _only(parts: dict[str, Tensor], what: str) -> Tensor:
    if len(parts) != 1:
        found = listing(list(parts), most=6) or "none"
        raise GradcliError(
            f"{what} needs one floating output, and the model returns {found}",
            "choose one with --output",
        )
    return next(iter(parts.values()))


def _criterion(name: str, parts: dict[str, Tensor], target: Any) -> Objective:
    output = _only(parts, f"the loss `{name}`")
    example = shape_text(output.shape) + (":0..1" if name == "bce" else "")
    if name == "cross_entropy" and output.dim() > 1:
        example = f"{shape_text(output.shape[:1] + output.shape[2:])}:int64:0..{output.shape[1]}"
    help = f"the output is {pytree.sketch(output)}, so try --target {example}"
    if not isinstance(target, Tensor):
        raise GradcliError(f"the loss `{name}` needs a target tensor", help)
    with users_errors(f"the loss `{name}`", help):
        return Objective([CRITERIA[name](output, target)], name, reads_target=True)


def _cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point() and target.shape == output.shape:
        return F.cross_entropy(output, target)
    if target.is_floating_point() and not torch.equal(target, target.round()):
        raise TypeError("class targets must be whole numbers")
    classes_second = output.shape[:1] + output.shape[2:] == target.shape
    if output.dim() > 2 and not classes_second and output.shape[:-1] == target.shape:
        output = output.movedim(-1, 1)  # a sequence model has its classes last
    return F.cross_entropy(output, target.long())


def _product(parts: dict[str, Tensor], vector: Any) -> Objective:
    vectors = [tensor for _, tensor in pytree.tensors(vector)]
    outputs = (
        list(parts.values()) if len(vectors) == len(parts) else [_only(parts, "`grad_output`")]
    )
    if [v.shape for v in vectors] != [output.shape for output in outputs]:
        raise GradcliError(
            f"`grad_output` is {pytree.sketch(vectors)}, "
            f"and the output is {pytree.sketch(outputs)}",
            "give it the output's shape",
        )
    vectors = [v.to(output.dtype) for v, output in zip(vectors, outputs)]
    return Objective(
        outputs, "none: a vector-Jacobian product with `grad_output`", vectors, projected=True
    )
