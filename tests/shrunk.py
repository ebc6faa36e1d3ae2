"""Transformers configs made small, so that a model builds in a moment and needs no download."""

import copy
import re

import numpy
import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = """CAUSAL_LM MASKED_LM SEQ_TO_SEQ_CAUSAL_LM IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ CTC
IMAGE_CLASSIFICATION OBJECT_DETECTION SEMANTIC_SEGMENTATION AUDIO_CLASSIFICATION VIDEO_CLASSIFICATION
ZERO_SHOT_IMAGE_CLASSIFICATION SEQUENCE_CLASSIFICATION""".split()
DEPTH = re.compile(
    r"(?!.*(dense|shared|per_|every|conv|extract|mlp|feature|adapter))(n_layer|depth|.*_?layers)$"
)
HEADS = re.compile(r"n_head|.*(attention|query|_num|^num|^n)_heads$")
WIDTH = re.compile(
    r"hidden_size|embedding_dim|d_model|n_embd|embed_dim|hidden_dim|emb_dim|.*projection_dim|out_hidden_size"
)
INNER = re.compile(
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dim_feedforward|n_inner|d_inner|mlp_dim).*"
)
EXPERTS = re.compile(r"(num|n|moe_num)_(local_|routed_)?experts")
UNUSABLE = {
    "align": {"projection_dim": 320},
    "efficientnet": {"hidden_dim": 1280},
    "inkling2_loop_text": {"num_hidden_layers": 18, "loop_layer_index_end": 12},
    "lw_detr": {"projector_scale_factors": [1.0], "num_feature_levels": 1, "num_queries": 20},
    "lw_detr_vit": {"image_size": 256},
    "pp_doclayout_v2": {"class_thresholds": [0.0, 0.0], "class_order": [0, 1]},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 900},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 900},
    "qwen3_omni_moe_audio_encoder": {"output_dim": 64, "downsample_hidden_size": 16},
    "rf_detr_dinov2": {"image_size": 336},
    "step3p5": {"sliding_window": 8},
}
"""Defaults with which no input runs, or that do not fit the rest once that is small."""
VOCABULARY, MOST_PARAMETERS = 1000, 130_000_000


def classes():
    """For each model type, the class of its first task."""
    found = {}
    for task in TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(kind, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def _shrink(data, narrow, tokens):
    """`narrow` is a width; or `heads`, for fewer of the same size; or None."""
    data, was = dict(data), data
    heads = max((n for k, n in was.items() if HEADS.fullmatch(k) and type(n) is int), default=2)
    for key, value in was.items():
        if isinstance(value, dict) and "model_type" in value:
            data[key] = _shrink(value, narrow, tokens)
        elif re.search(r"token_(id|index)s?$|padding_idx", key) and value is not None:
            ids = [
                tokens.setdefault(n, VOCABULARY - 1 - len(tokens)) if n > 900 else n
                for n in numpy.ravel(value).tolist()
            ]
            data[key] = ids if isinstance(value, list) else ids[0]
        elif re.fullmatch(r"(image|video|audio)_token_(id|index)", key) and value is None:
            data[key] = VOCABULARY // 2 + ord(key[0])
        elif key == "deepstack_visual_indexes":
            data[key] = [0]
        elif key == "num_experts_per_tok" and value is None:
            data[key] = 2
        elif key == "depth_coefficient":
            data[key] = 0.2
        elif key == "width_coefficient":
            data[key] = 1.0
        elif key == "initializer_range" and value:
            data[key] = max(value, 0.02)  # at 1e-10, random weights give nothing but rounding
        elif type(value) is not int:
            continue
        elif "vocab_size" in key:
            data[key] = min(value, VOCABULARY)
        elif key == "image_size" and value > 224 and "num_windows" not in was:
            patch = was.get("patch_size")
            data[key] = 16 * patch if type(patch) is int and patch > 4 else 128
        elif DEPTH.match(key) and max(was.get("out_indices") or [0]) <= 4:
            data[key] = min(value, 4 if data.get("layer_types") else 2)
        elif INNER.fullmatch(key) and value > 0:
            data[key] = min(value, 64)
        elif EXPERTS.fullmatch(key) and value > 8:
            data[key] = 8
        elif key in (
            "n_group",
            "num_groups",
            "num_expert_group",
            "topk_group",
            "first_k_dense_replace",
        ):
            data[key] = min(value, 1)
        elif re.fullmatch(r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts", key):
            data[key] = min(value, 2)
        elif key == "out_hidden_size" and tokens.get("width"):
            data[key] = tokens["width"]
        elif narrow and WIDTH.fullmatch(key):
            data[key] = value * 2 // max(heads, 2) if narrow == "heads" else min(value, narrow)
        elif narrow and (HEADS.fullmatch(key) or re.search(r"key_value_heads$|^n_groups$", key)):
            data[key] = min(value, 1 if key == "num_key_value_heads" and value < heads else 2)
    data |= UNUSABLE.get(was.get("model_type"), {})
    rope, heads = data.get("rope_parameters"), data.get("num_attention_heads")
    if (
        heads
        and isinstance(rope, dict)
        and re.match(r"qwen2(_5)?_(vl|omni)|glm(4v|_image|_ocr)", data.get("model_type", ""))
    ):
        size = data.get("head_dim") or data["hidden_size"] // heads  # its three axes must fill it
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        data["rope_parameters"] = rope | {
            "mrope_section": [pairs - 2 * (pairs // 3), *[pairs // 3] * 2]
        }
    layers = was.get("num_hidden_layers")
    for key, value in data.items():
        if isinstance(value, list) and isinstance(layers, int) and len(value) == layers > 4:
            data[key] = value[: data["num_hidden_layers"]]
    return data


def configs(kind, name):
    """Those that build and are small enough, the smallest first."""
    whole = transformers.AutoConfig.for_model(kind)
    for narrow in (64, "heads", None, "whole"):
        try:
            data = whole.to_dict()
            if narrow != "whole":
                text = _shrink(data.get("text_config") or {}, narrow, {})
                data = _shrink(data, narrow, {"width": text.get("hidden_size")})
            config = type(whole).from_dict(copy.deepcopy(data) | {"architectures": [name]})
            with torch.device("meta"):
                size = getattr(transformers, name)(copy.deepcopy(config)).num_parameters()
        except Exception:
            continue
        if size < MOST_PARAMETERS:
            yield config
