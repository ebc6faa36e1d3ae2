"""The flags that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradcli.errors import GradcliError

if TYPE_CHECKING:
    from gradcli.spec.model import Spec


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, **more)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options, which typer then sees as flags of its own."""
    own = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    members = {
        name: inspect.signature(group, eval_str=True).parameters for name, group in groups.items()
    }
    flat = [p for name in own for p in (members[name].values() if name in groups else [own[name]])]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        built = {
            name: group(**{k: values.pop(k) for k in members[name]})
            for name, group in groups.items()
        }
        command(**built, **values)

    wrapper.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in flat}
    return wrapper


MODEL_HELP = (
    "A torchvision name, FILE.py[:NAME], MODULE:NAME, "
    "fn:FILE.py:NAME, hf:NAME, timm:NAME or SPEC.yaml."
)
Model = Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
FailOn = Annotated[
    str, typer.Option(metavar="LEVEL", help="The severity that exits 1: error, warning or never.")
]
Pdb = Annotated[bool, switch("--pdb", "Open the debugger at the line of the first error.")]
Live = Annotated[bool, switch("--live", "Run again whenever the source or the spec is saved.")]


@dataclass
class ModelOptions:
    """The flags that say which model to load, and what to give it."""

    spec: Annotated[Path | None, option("FILE", "A YAML spec. Flags override it.")] = None
    arg: Annotated[
        list[str] | None,
        option("KEY=VALUE", "An argument for the model's constructor. Repeatable."),
    ] = None
    weights: Annotated[
        str | None, option("FILE", "A checkpoint, or a torchvision weights name.")
    ] = None
    trust_remote_code: Annotated[
        bool, switch("--trust-remote-code", "Let an hf: model run its own code.")
    ] = False
    input: Annotated[
        list[str] | None,
        option(
            "SHAPE", "A random input, as in 4x8 or mask=4x8:bool or 4x8:int64:0..10. Repeatable."
        ),
    ] = None
    batch: Annotated[
        str | None, option("FILE:NAME", "Real data: a function, Dataset or DataLoader.")
    ] = None
    output: Annotated[
        str | None, option("PATH", "The part of the output to use: an index, key or dotted path.")
    ] = None
    seed: Annotated[
        str | None, option("N", "The seed for torch, NumPy and random. Default: 0.")
    ] = None
    device: Annotated[
        str | None,
        option("NAME", "cpu (default), cuda, cuda:N, mps, xpu, auto, or meta for structure only."),
    ] = None
    mode: Annotated[str | None, option("NAME", "The model's mode: train (default) or eval.")] = None
    autocast: Annotated[str | None, option("DTYPE", "Run under autocast: bfloat16 or float16.")] = (
        None
    )

    def build(self, model: str | None, *groups: LossOptions | WatchOptions, **more: Any) -> Spec:
        from gradcli.spec.parse import SPEC_SUFFIXES, build_spec, nested, parse_argument

        flags = {
            key: value for group in (self, *groups) for key, value in vars(group).items()
        } | more
        path = flags.pop("spec")
        if model and model.lower().endswith(SPEC_SUFFIXES):
            if path:
                raise GradcliError(f"two specs given: {model} and {path}", "give one")
            path, model = Path(model), None
        optimizer = {"name": flags.pop("optimizer", None), "lr": flags.pop("lr", None)}
        flags["optimizer"] = {key: value for key, value in optimizer.items() if value is not None}
        flags["args"] = nested(map(parse_argument, flags.pop("arg") or ()))
        flags["inputs"], flags["model"] = flags.pop("input"), model
        return build_spec(
            path, {k: v for k, v in flags.items() if v is not False and v not in ([], {})}
        )


@dataclass
class LossOptions:
    """The flags for the loss, and for the optimizer of `--steps`."""

    loss: Annotated[
        str | None,
        option(
            "NAME", "auto (default), sum, mean, mse, l1, cross_entropy, bce or FILE.py:FUNCTION."
        ),
    ] = None
    target: Annotated[str | None, option("SHAPE", "The loss's target, written like an input.")] = (
        None
    )
    passes: Annotated[str | None, option("N", "Accumulate the gradients of N backward passes.")] = (
        None
    )
    optimizer: Annotated[
        str | None, option("NAME", "For --steps: any torch.optim class. Default: sgd.")
    ] = None
    lr: Annotated[str | None, option("RATE", "For --steps: the learning rate.")] = None


@dataclass
class WatchOptions:
    """The flags that say what to look at, and what to expect or allow."""

    watch: Annotated[
        list[str] | None,
        option(
            "NAME",
            "Show the gradient of a variable, FILE.py:LINE, module, input or output. Repeatable.",
        ),
    ] = None
    activations: Annotated[
        bool, switch("--activations", "Show the output of every layer, and its gradient.")
    ] = False
    values: Annotated[
        bool, switch("--values", "Print each gradient of up to 1,000 elements in full.")
    ] = False
    terms: Annotated[bool, switch("--terms", "Show each term of the loss, and its formula.")] = (
        False
    )
    verify: Annotated[
        bool, switch("--verify", "Check that the gradient is the loss's derivative.")
    ] = False
    expect: Annotated[
        list[str] | None,
        option(
            "WHAT",
            "Fail unless this holds: learns, trains=GLOB, frozen=GLOB, independent=DIM or "
            "causal=DIM. Repeatable.",
        ),
    ] = None
    allow: Annotated[
        list[str] | None,
        option("[CODE:]GLOB", "Accept the findings on these parameters. Repeatable."),
    ] = None

    def spec(self) -> Spec:
        """For a training loop, which brings its own model."""
        from gradcli.spec.parse import parse_keywords

        return parse_keywords(**{key: value for key, value in vars(self).items() if value})
