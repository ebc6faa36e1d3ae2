"""Transformers models: the class that the config names."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradcli.errors import GradcliError
from gradcli.load.hub import config as hub_config
from gradcli.load.hub.labels import Labels
from gradcli.load.hub.search import Inputs
from gradcli.load.subject import Subject, build, optional
from gradcli.load.usercode import summary
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Spec
from gradcli.spec.shapes import parse_dtype


def load(spec: Spec) -> Subject:
    transformers = optional("transformers", "hf")
    name = spec.model.removeprefix("hf:")
    adapter = Path(name, "adapter_config.json")
    with _loading(name):
        base = (
            json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else name
        )
        config = transformers.AutoConfig.from_pretrained(
            base, trust_remote_code=spec.trust_remote_code
        )
    values = dict(spec.args)
    given = values.pop("dtype", None) or values.pop("torch_dtype", None) or "float32"
    dtype = getattr(torch, parse_dtype(given))
    hub_config.change(config, values, name)

    kind, remote = _model_class(transformers, config, spec.trust_remote_code)
    notes = []
    if getattr(config, "auto_map", None) and not spec.trust_remote_code:
        notes.append("the model's own code was not used; --trust-remote-code runs it")
    no_weights = (
        Path(base).is_dir()
        and not any(Path(base).glob("*model*.safetensors"))
        and not any(Path(base).glob("*model*.bin"))
    )
    with _loading(name):
        if spec.device == "meta" or no_weights or spec.weights:
            factory = partial(kind.from_config, **remote) if hasattr(kind, "from_config") else kind
            config.dtype = torch.float32
            model = build(spec, lambda: factory(config), name, {}).to(dtype)
            if spec.device != "meta" and not spec.weights:
                notes.append("the folder holds no weights, so they are random")
        else:
            seed_everything(spec.seed)
            model = kind.from_pretrained(base, config=config, dtype=dtype, **remote)
        inner = model
        if adapter.exists():
            model = optional("peft", "hf").PeftModel.from_pretrained(model, name, is_trainable=True)
    description = f"{spec.model} ({type(inner).__name__})"
    inputs = Inputs(inner, spec.seed, can_run=spec.device != "meta")

    def draw(batch: int) -> dict[str, Any] | None:
        if not inputs.parts and inputs.find() and inputs.can_run:
            notes.extend(
                f"it ran without `{each}`, since it took none that gradcli tried; --input gives one"
                for each in inputs.missed()
            )
        return inputs.draw(batch) if inputs.parts else None

    labels = Labels(inner, spec.seed, notes)
    return Subject(model, description, None, labels.added, draw, notes=notes)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except GradcliError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise GradcliError(
                f"{name} comes with code of its own, which runs only when asked for",
                "read that code, then pass --trust-remote-code",
            ) from None
        help = "give a hub name, or a folder that holds a config.json"
        raise GradcliError(f"cannot load {name}: {summary(error).splitlines()[0]}", help) from error


def _model_class(transformers: Any, config: Any, trusted: bool) -> tuple[Any, dict[str, bool]]:
    own = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    if trusted and own:
        return getattr(transformers, max(own, key=len)), {"trust_remote_code": True}
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name), {}
    return transformers.AutoModel, {"trust_remote_code": trusted}
