"""Transformers models: the class that the config names, with valid inputs and its own loss."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcli.errors import GradcliError, suggest
from gradcli.load.subject import Arguments, Subject, build, optional
from gradcli.load.tensors import generator
from gradcli.load.usercode import summary
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Inputs, Spec, TensorSpec

BATCH = 2
TOKENS = 16
AUDIO_SAMPLES = 16_000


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
    for key, value in spec.args.items():
        if key == "attn_implementation":
            key = f"_{key}"
        elif not hasattr(config, key):
            raise GradcliError(
                f"the config of {name} has no `{key}`", suggest(key, config.to_dict())
            )
        setattr(config, key, value)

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
            model = build(spec, lambda: factory(config), name, {})
            notes += ["the folder holds no weights, so they are random"] * (
                spec.device != "meta" and not spec.weights
            )
        else:
            seed_everything(spec.seed)
            model = kind.from_pretrained(base, config=config, dtype=torch.float32, **remote)
        inner = model
        if adapter.exists():
            model = optional("peft", "hf").PeftModel.from_pretrained(model, name, is_trainable=True)
    description = f"{spec.model} ({type(inner).__name__})"
    return Subject(
        model, description, _main_inputs(inner), partial(_completed, inner, spec.seed), notes=notes
    )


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


def _accepted(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _main_inputs(model: Any) -> Inputs | None:
    config, accepted = model.config, _accepted(model)
    names = (
        {model.main_input_name}
        if isinstance(model.main_input_name, str)
        else set(model.main_input_name)
    )
    if hasattr(model, "logit_scale"):  # two towers, as in CLIP
        names |= {"input_ids", "pixel_values"} & accepted
    inputs: dict[str, Any] = {}
    if "input_ids" in names:
        inputs["input_ids"] = TensorSpec((BATCH, _length(config)), "int64", _token_range(config))
    if "pixel_values" in names:
        vision = (
            getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        )
        size = getattr(vision, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        inputs["pixel_values"] = TensorSpec(
            (BATCH, *frames, getattr(vision, "num_channels", 3), *size)
        )
    if "input_values" in names:
        inputs["input_values"] = TensorSpec((BATCH, AUDIO_SAMPLES))
    if "input_features" in names and hasattr(config, "num_mel_bins"):
        inputs["input_features"] = TensorSpec(
            (1, config.num_mel_bins, 2 * config.max_source_positions)
        )
    return Inputs(keywords=inputs) if inputs else None


def _text(config: Any) -> Any:
    return config.get_text_config(decoder=True) if not hasattr(config, "vocab_size") else config


def _length(config: Any) -> int:
    limits = [
        getattr(_text(config), key, None)
        for key in ("max_position_embeddings", "max_target_positions")
    ]
    return min(
        [TOKENS, *(max(2, limit - 2) for limit in limits if isinstance(limit, int) and limit > 0)]
    )


def _token_range(config: Any) -> tuple[int, int]:
    """The longest run of ids with no special token in it. Padding would zero gradients."""
    text = _text(config)
    keys = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
    special = [token for key in keys if isinstance(token := getattr(text, key, None), int)]
    edges = sorted({-1, text.vocab_size, *(token for token in special if token < text.vocab_size)})
    return max(((low + 1, high) for low, high in pairwise(edges)), key=lambda run: run[1] - run[0])


def _completed(model: Any, seed: int, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    """Add labels, so that the model returns its own loss, and what its decoder needs."""
    config, accepted, kind = model.config, _accepted(model), type(model).__name__
    main = (
        args[0] if args else next((kwargs[k] for k in ("input_ids", *kwargs) if k in kwargs), None)
    )
    if not isinstance(main, Tensor):
        return args, kwargs
    random, batch = generator(seed, "target"), len(main)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, (batch, *shape), generator=random)

    extra: dict[str, Any] = {}
    if kind.endswith("ForCTC"):  # short, or no alignment exists and the loss is infinite
        extra["labels"] = draw(*_token_range(config), 2)
    elif kind.endswith("ForTokenClassification"):
        extra["labels"] = draw(0, config.num_labels, main.shape[1])
    elif kind.endswith("Classification"):
        many = getattr(config, "problem_type", None) in ("multi_label_classification", "regression")
        single = config.num_labels > 1 and not many
        extra["labels"] = (
            draw(0, config.num_labels) if single else draw(0, 2, config.num_labels).float()
        )
    elif "start_positions" in accepted:
        extra = {name: draw(0, main.shape[1]) for name in ("start_positions", "end_positions")}
    elif config.is_encoder_decoder and "decoder_input_ids" in accepted:
        key = "labels" if "labels" in accepted else "decoder_input_ids"
        extra[key] = draw(*_token_range(config), _length(config))
    elif (
        kind.endswith(("LM", "LMHeadModel", "ForConditionalGeneration"))
        and not main.is_floating_point()
    ):
        extra["labels"] = main.clone()
    elif "return_loss" in accepted:
        extra["return_loss"] = True
    return args, {key: value for key, value in extra.items() if key in accepted} | kwargs
