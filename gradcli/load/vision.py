"""torchvision's models, with inputs that suit each family."""

from __future__ import annotations

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision import models

from gradcli.errors import GradcliError, suggest
from gradcli.load.subject import Arguments, Subject, build
from gradcli.spec.model import Inputs, Spec, TensorSpec

SHAPES = {
    "vit_": (2, 3, 224, 224),
    "maxvit": (2, 3, 224, 224),
    "inception": (2, 3, 299, 299),
    "swin3d": (2, 3, 4, 64, 64),
    "mvit": (1, 3, 16, 224, 224),
    "s3d": (1, 3, 16, 224, 224),
    "r3d": (2, 3, 4, 32, 32),
    "mc3": (2, 3, 4, 32, 32),
    "r2plus1d": (2, 3, 4, 32, 32),
    "raft": (1, 3, 128, 128),
}
DEFAULT_SHAPE = (2, 3, 64, 64)  # batch normalisation needs two samples, and more than 1x1 maps
DETECTOR_SIZE = 224  # detectors scale images up to 800 pixels unless told otherwise
BOX_SIDES = (0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.98)  # one for each level of a feature pyramid


def load(spec: Spec) -> Subject:
    name = spec.model.lower()
    if name not in models.list_models():
        help = suggest(name, models.list_models())
        if Path(f"{spec.model}.py").exists() or not help.startswith("did"):
            help = f"name a torchvision model, or your own as {spec.model}.py:CLASS"
        raise GradcliError(f"unknown model `{spec.model}`", help)
    builder = models.get_model_builder(name)
    defaults: dict[str, Any] = {}
    if "weights_backbone" in inspect.signature(builder).parameters:
        defaults["weights_backbone"] = None  # or it would be downloaded
    if name.removeprefix("quantized_") in ("googlenet", "inception_v3") and not spec.weights:
        defaults["init_weights"] = True
    detector = ".detection" in builder.__module__
    if detector and not name.startswith("ssd") and spec.inputs is None and not spec.batch:
        defaults |= {"min_size": DETECTOR_SIZE, "max_size": DETECTOR_SIZE}
    named_weights = bool(spec.weights) and not Path(spec.weights or "").is_file() and _is_name(spec)
    if named_weights and spec.device != "meta":
        defaults["weights"] = _weights(name, spec.weights or "")
    model = build(spec, builder, name, defaults | spec.args)

    bare = name.removeprefix("quantized_")
    shape = next((s for prefix, s in SHAPES.items() if bare.startswith(prefix)), DEFAULT_SHAPE)
    if size := getattr(model, "image_size", None):
        shape = (2, 3, size, size)
    image = TensorSpec(shape=shape, range=(0, 1) if detector else None)
    inputs = Inputs([image, image] if name.startswith("raft") else [image])
    complete = partial(_detection_arguments, name, model) if detector else None
    return Subject(model, name, inputs, complete, has_weights=named_weights)


def _is_name(spec: Spec) -> bool:
    return (spec.weights or "").split("_Weights.")[-1].isidentifier()


def _weights(model: str, name: str) -> Any:
    known = models.get_model_weights(model).__members__
    member = name.rpartition(".")[2].upper()
    if member not in known:
        raise GradcliError(
            f"`{name}` is neither a file nor weights of {model}", suggest(member, known)
        )
    return known[member]


def _detection_arguments(
    name: str, model: Any, args: list[Any], kwargs: dict[str, Any]
) -> Arguments:
    """A detector takes a list of images and, to train, a target for each."""
    images = args[0] if args else kwargs.pop("images", [])
    if isinstance(images, Tensor):
        images = list(images) if images.dim() == 4 else [images]
    if len(args) > 1 or "targets" in kwargs or not model.training:
        return [images, *args[1:]], kwargs
    return [images, [_target(name, model, image) for image in images]], kwargs


def _target(name: str, model: Any, image: Tensor) -> dict[str, Tensor]:
    if image.dim() != 3:
        raise GradcliError("a detector takes images of 3xHxW", "try --input 2x3x224x224:0..1")
    height, width = image.shape[1:]
    sides = torch.tensor(BOX_SIDES)[:, None]
    corners = (1 - sides) * torch.linspace(0.1, 0.9, len(sides))[:, None]
    boxes = torch.cat([corners, corners, corners + sides, corners + sides], dim=1)
    boxes *= torch.tensor([width, height, width, height])
    target = {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}
    if name.startswith("mask"):
        target["masks"] = torch.zeros(len(boxes), height, width, dtype=torch.uint8)
        for mask, (left, top, right, bottom) in zip(target["masks"], boxes.int().tolist()):
            mask[top:bottom, left:right] = 1
    if name.startswith("keypoint"):
        points = model.roi_heads.keypoint_predictor.out_channels
        along = torch.linspace(0.1, 0.9, points)[None, :, None]
        places = boxes[:, None, :2] * (1 - along) + boxes[:, None, 2:] * along
        target["keypoints"] = torch.cat([places, torch.ones(len(boxes), points, 1)], dim=2)
    return target
