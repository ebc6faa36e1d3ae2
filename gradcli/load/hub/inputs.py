"""All that a Transformers model can take, by the names of its arguments and by its config.

One name means several shapes across models, so each kind of input has a few candidates.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcli.load.hub import config as hub_config
from gradcli.load.hub.config import setting
from gradcli.load.tensors import generator

Keywords = dict[str, Any]
Part = Callable[["Draw"], Keywords]

BATCH, AUDIO_SAMPLES, AUDIO_FRAMES = 2, 16_000, 128
VISION, AUDIO = ("vision", "visual", "image", "encoder", "backbone"), ("audio", "speech", "encoder")


class Draw:
    """Random tensors for one batch."""

    def __init__(self, model: Any, seed: int, batch: int = BATCH) -> None:
        self.config, self.batch, self.random = model.config, batch, generator(seed, "inputs")
        self.dtype, self.length = model.dtype, hub_config.length(model.config)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn((self.batch, *shape), generator=self.random).to(self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, (self.batch, *shape), generator=self.random)

    def tokens(self, *shape: int) -> Tensor:
        return self.integers(*hub_config.token_range(self.config), *shape or (self.length,))


def _size(value: Any) -> tuple[int, ...]:
    if isinstance(value, dict):
        return tuple(value.values())[:2] * (2 // min(len(value), 2))
    return (value, value) if isinstance(value, int) else tuple(value)[-2:]


def _texts(config: Any, names: set[str]) -> Iterator[Part]:
    def ended(draw: Draw) -> Keywords:  # a classifier may read the sequence at its end token
        ids, end = draw.tokens(), setting(config, "eos_token_id", "text")
        ids[:, -1] = end[0] if isinstance(end, list) else end
        return {"input_ids": ids}

    yield lambda draw: {"input_ids": draw.tokens()}
    yield ended
    yield lambda draw: {"input_ids": draw.tokens(3, draw.length)}  # choices
    if latents := setting(config, "latent_query_num"):
        yield lambda draw: {"input_ids": draw.tokens(latents + draw.length)}
    if books := setting(config, "num_codebooks num_channels"):
        yield lambda draw: {"input_ids": draw.tokens(books, draw.length).flatten(0, 1)}
    if multiple := setting(config, "axial_pos_shape"):
        yield lambda draw: {"input_ids": draw.tokens(multiple[0] * multiple[1])}


def _images(config: Any, names: set[str]) -> Iterator[Part]:
    get = partial(setting, config)
    key = next((n for n in ("pixel_values", "pixel_values_videos") if n in names), "pixel_values")
    size = _size(get("image_size img_size crop_size", *VISION, default=224))
    channels = get("num_channels in_channels in_chans", *VISION, default=3)
    patch = _size(get("patch_size", *VISION, default=16))

    def image(*before: int, size: tuple[int, ...] = size, told: bool = False) -> Part:
        def part(draw: Draw) -> Keywords:
            sizes = {"image_sizes": torch.tensor([size] * draw.batch)} if told else {}
            return {key: draw.floats(*before, channels, *size)} | sizes

        return part

    def patches(*shape: int) -> Part:
        def part(draw: Draw) -> Keywords:
            grid = torch.tensor([[1, side, side]] * draw.batch)
            return {key: draw.floats(side * side, *shape).flatten(0, 1), "image_grid_thw": grid}

        return part

    if "image_grid_thw" in names:
        side, depth = (
            2 * get("spatial_merge_size", *VISION, default=2),
            get("temporal_patch_size", *VISION, default=1),
        )
        yield patches(channels * depth * patch[0] * patch[1])
        yield patches(channels, *patch)
    if frames := get("num_frames frames_per_clip", *VISION):
        yield image(frames)
    yield image()
    if "image_sizes" in names:
        yield from (image(*tiles, told=True) for tiles in ((), (2,), (3,), (5,)))
    yield from (image(1), image(2), image(4), image(size=(256, 256)))
    if tube := get("temporal_patch_size", *VISION):  # a patch a sample, with its channels last
        yield lambda draw: {key: draw.floats(tube, *patch, channels)}
    if "spatial_shapes" in names:
        yield lambda draw: {
            key: draw.floats(16, channels * patch[0] * patch[1]),
            "pixel_attention_mask": draw.integers(1, 2, 16),
            "spatial_shapes": draw.integers(4, 5, 2),
        }


def _sounds(config: Any, names: set[str]) -> Iterator[Part]:
    get = partial(setting, config)
    key = "input_features" if "input_features" in names else "input_values"
    if names >= {"input_features", "input_values"}:
        yield from _sounds(config, names - {"input_features"})
    bins = "num_mel_bins input_feat_per_channel feature_projection_input_dim feature_size input_dim"
    width, frames = get(bins, *AUDIO), get("max_source_positions", *AUDIO)
    shapes: list[tuple[int, ...]]
    shapes = [(width, 2 * frames)] if width and frames and get("num_mel_bins", *AUDIO) else []
    if width:
        long = get("max_length", *AUDIO) if key == "input_values" else None
        shapes += [
            (long or AUDIO_FRAMES, width),
            (width, AUDIO_FRAMES),
            (1, 2 * AUDIO_FRAMES, width),
        ]
        shapes += [(AUDIO_FRAMES, stacked * width) for stacked in (2, 4)]
    waves = [(AUDIO_SAMPLES,), (get("audio_channels", *AUDIO, default=1), AUDIO_SAMPLES)]
    masks = [name for name in ("feature_attention_mask", "input_features_mask") if name in names]

    def sound(shape: tuple[int, ...], draw: Draw) -> Keywords:
        mask = draw.integers(1, 2, next((n for n in shape if n != width), shape[0]))
        return {key: draw.floats(*shape)} | dict.fromkeys(masks, mask)

    yield from (partial(sound, shape) for shape in shapes)
    if key == "input_values":
        yield from (partial(sound, shape) for shape in waves)


def _series(config: Any, names: set[str]) -> Iterator[Part]:
    steps, channels = setting(config, "context_length"), setting(config, "num_input_channels")

    def with_times(draw: Draw) -> Keywords:
        spans = {"past": steps + max(config.lags_sequence), "future": config.prediction_length}
        found = {"past_observed_mask": torch.ones(draw.batch, spans["past"])}
        for when, span in spans.items():
            found[f"{when}_values"] = draw.floats(span)
            found[f"{when}_time_features"] = draw.floats(span, config.num_time_features)
        return found

    yield (
        with_times
        if "past_time_features" in names
        else lambda draw: {"past_values": draw.floats(steps, *filter(None, [channels]))}
    )


def _patches(config: Any, names: set[str]) -> Iterator[Part]:
    def part(draw: Draw) -> Keywords:  # each starts with its row and its column
        width = setting(config, "patch_embed_hidden_size", *VISION)
        places = draw.integers(1, 5, 16, 2).to(draw.dtype)
        return {"flattened_patches": torch.cat([places, draw.floats(16, width)], -1)}

    yield part


KINDS = {
    "flattened_patches": _patches,
    "input_ids": _texts,
    "pixel_values pixel_values_videos": _images,
    "input_features input_values": _sounds,
    "past_values": _series,
}


def companions_of(draw: Draw, given: Keywords, names: set[str]) -> Keywords:
    """What follows from the main inputs. A model that does not name one is not given it."""
    found: Keywords = {"use_cache": False}
    sees = not given.keys().isdisjoint(("pixel_values", "flattened_patches"))
    if sees and (latents := setting(draw.config, "latent_query_num")):
        places = torch.arange(given["input_ids"].shape[1])
        found["image_embeds_position_mask"] = (places < latents).expand(draw.batch, -1)
    if draw.config.is_encoder_decoder or "input_ids" not in given:
        books = getattr(getattr(draw.config, "decoder_config", None), "num_channels", None)
        found["decoder_input_ids"] = draw.tokens(draw.length, *filter(None, [books]))
    if (ids := given.get("input_ids")) is not None:
        corners = draw.integers(0, 400, *ids.shape[1:], 2)
        found["attention_mask"] = torch.ones_like(ids)
        for other in sorted(n for n in names - {"decoder_input_ids"} if n.endswith("_input_ids")):
            if placeholder(draw.config, other.removesuffix("_input_ids")) is None:
                found[other] = draw.integers(4, 20, 4)  # of a second encoder, with few tokens
                found[other.replace("input_ids", "attention_mask")] = draw.integers(1, 2, 4)
        found["image_attention_mask"] = torch.ones_like(ids)[..., None]
        found["lang_ids"] = draw.integers(0, 1)
        found["bbox"] = torch.cat([corners, corners + 100], -1)
    if width := setting(draw.config, "max_action_dim"):  # a robot's policy
        found["actions"] = draw.floats(draw.config.chunk_size, width)
        found["state"] = draw.floats(setting(draw.config, "max_state_dim", default=width))
        found["pixel_attention_mask"] = draw.integers(1, 2, 1).bool()
    return found


def optional_inputs(draw: Draw, given: Keywords) -> Iterator[Keywords]:
    """Optional inputs that bring further weights into play."""
    config, ids, pixels = draw.config, given.get("input_ids"), given.get("pixel_values")
    if ids is not None:
        yield {"global_attention_mask": (torch.arange(ids.shape[-1]) < 2).long().expand_as(ids)}
        crosses = setting(config, "add_cross_attention") or setting(config, "decoder_layers")
        if crosses and (width := setting(config, "cross_attention_hidden_size hidden_size")):
            yield {"encoder_hidden_states": draw.floats(8, width)}
        if width := setting(config, "visual_embedding_dim"):
            yield {"visual_embeds": draw.floats(4, width)}
    if pixels is not None and (patch := setting(config, "patch_size", *VISION)):
        rows, columns = (side // each for side, each in zip(pixels.shape[-2:], _size(patch)))
        tubes = (
            pixels.shape[1] // setting(config, "tubelet_size", default=1) if pixels.dim() > 4 else 1
        )
        yield {
            "bool_masked_pos": (torch.arange(tubes * rows * columns) % 2 == 0).expand(
                draw.batch, -1
            )
        }


def with_placeholders(
    draw: Draw, given: Keywords, counts: dict[str, int], names: set[str]
) -> Keywords:
    """A language model is told by a special token where each feature of an image or sound goes."""
    marks = [placeholder(draw.config, kind) for kind, n in counts.items() for _ in range(n)]
    if not marks:
        return given
    ids = given["input_ids"]
    start = setting(draw.config, "vision_start_token_id boi_token_index") or int(ids[0, 0])
    ids = torch.cat([torch.tensor([start, *marks]).expand(len(ids), -1), ids], 1)
    types = (ids == placeholder(draw.config, "image")).long() if "image" in counts else ids * 0
    found = dict.fromkeys({"token_type_ids", "mm_token_type_ids"} & names, types)
    return given | found | {"input_ids": ids}


def placeholder(config: Any, kind: str) -> Any:
    kinds = [kind, "video"] if kind == "image" else [kind]
    return setting(config, " ".join(f"{k}_token_id {k}_token_index" for k in kinds), "vlm")
