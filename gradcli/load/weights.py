"""Load a state dict, wherever a checkpoint keeps it and whatever wrapped the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gradcli.errors import GradcliError, listing, shape_text
from gradcli.load.files import read_tensors
from gradcli.load.usercode import users_errors
from gradcli.report.names import unwrapped

PART = ".*"  # ends the path of one module's weights among those of a larger model


def load_weights(model: nn.Module, file: str) -> list[str]:
    """Returns a note if the file holds more than was loaded."""
    wanted = model.state_dict(keep_vars=True)
    data = read_tensors(Path(file), beside=True)
    fits = [(path, _renamed(found, wanted)) for path, found in _state_dicts(data)]
    if not fits:
        read_tensors(Path(file))  # it raises if the weights are inside a pickled object
        raise GradcliError(f"{file} holds no state dict", "save `model.state_dict()`")
    # Of equally good ones, the trained weights come before their moving average.
    chosen, state = max(
        fits, key=lambda fit: (len(fit[1].keys() & wanted.keys()), "ema" not in fit[0].lower())
    )

    loaded = {id(wanted[key]) for key in state.keys() & wanted.keys()}  # safetensors omits aliases
    missing = [
        k for k in wanted if id(wanted[k]) not in loaded and not k.endswith("num_batches_tracked")
    ]
    problems = {
        "missing": missing,
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key}: {shape_text(state[key].shape)}, not {shape_text(tensor.shape)}"
            for key, tensor in wanted.items()
            if isinstance(state.get(key), Tensor)
            and not nn.parameter.is_lazy(tensor)
            and state[key].shape != tensor.shape
        ],
    }
    if details := [
        f"{len(keys)} {kind}: {listing(keys, most=10)}" for kind, keys in problems.items() if keys
    ]:
        help = "build the model with the arguments that it was trained with"
        for name, part in model.named_children():
            if part.state_dict().keys() == state.keys():
                help = f"it fits `{name}` alone: name that as the model, or load it in a factory"
        raise GradcliError(f"{file} does not fit the model", help, details)
    with users_errors(f"loading {file}"):
        model.load_state_dict(state, strict=False)
    if others := [p[1:] for p, other in fits if p != chosen and other.keys() == state.keys()]:
        return [f"{file} also holds {listing(others)}; only `{chosen[1:]}` was loaded"]
    return [f"of {file}, only `{chosen[1:]}` was loaded"] if chosen.endswith(PART) else []


def _state_dicts(
    data: Any, path: str = "", depth: int = 0
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(data, Mapping):
        if all(isinstance(key, str) for key in data) and any(
            isinstance(v, Tensor) for v in data.values()
        ):
            yield path, data
            prefixes = dict.fromkeys(key.partition(".")[0] for key in data)
            if len(prefixes) > 1:
                for prefix in prefixes:
                    inner = {
                        k.partition(".")[2]: data[k] for k in data if k.startswith(f"{prefix}.")
                    }
                    yield f"{path}.{prefix}{PART}", inner
        if depth < 3:
            for key, value in data.items():
                yield from _state_dicts(value, f"{path}.{key}", depth + 1)


def _renamed(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Under the model's own names, once wrappers and a prefix common to all keys are gone."""
    own = {unwrapped(key): key for key in wanted}
    keys = {key: unwrapped(key) for key in state}
    while (
        own.keys().isdisjoint(keys.values())
        and len({k.partition(".")[0] for k in keys.values()}) == 1
    ):
        if not all("." in name for name in keys.values()):
            return dict(state)
        keys = {key: name.partition(".")[2] for key, name in keys.items()}
    return {
        key if key in wanted else own.get(keys[key], key): value for key, value in state.items()
    }
