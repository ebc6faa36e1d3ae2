"""timm's models, by name or from a folder."""

from __future__ import annotations

from pathlib import Path

from gradcli.errors import GradcliError, suggest
from gradcli.load.subject import Subject, build, optional
from gradcli.spec.model import Inputs, Spec, TensorSpec


def load(spec: Spec) -> Subject:
    """An architecture's name gives random weights. A tag, a hub name or a folder gives its own."""
    timm = optional("timm", "timm")
    name = spec.model.removeprefix("timm:")
    trained = "." in name or "/" in name or Path(name).is_dir()
    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise GradcliError(f"timm has no model `{name}`", suggest(name, timm.list_models()))
    pretrained = trained and not spec.weights and spec.device != "meta"
    model = build(
        spec, timm.create_model, name, {"model_name": name, "pretrained": pretrained} | spec.args
    )

    channels, *size = model.pretrained_cfg.get("input_size", (3, 224, 224))
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    size = spec.args.get("img_size", size)
    size = (size, size) if isinstance(size, int) else size
    image = TensorSpec(shape=(2, spec.args.get("in_chans", channels), *size))
    return Subject(model, spec.model, Inputs([image]))
