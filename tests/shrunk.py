"""Transformers configs made small, so that a model builds in a moment and needs no download."""

import copy
import re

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
    r"hidden_size|d_model|n_embd|embed_dim|hidden_dim|emb_dim|.*projection_dim|out_hidden_size"
)
INNER = re.compile(
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dim_feedforward|n_inner|d_inner|mlp_dim).*"
)
EXPERTS = re.compile(r"(num|n|moe_num)_(local_|routed_)?experts")
MOST_PARAMETERS = 200_000_000


def classes():
    """For each model type, the class of its first task."""
    found = {}
    for task in TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(kind, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def _shrink(data, narrow, heads_too):
    data = dict(data)
    layers = data.get("num_hidden_layers")
    for key, value in data.items():
        if isinstance(value, dict) and "model_type" in value:
            data[key] = _shrink(value, narrow, heads_too)
        elif type(value) is not int:
            continue
        elif DEPTH.match(key):
            data[key] = min(value, 4 if "layer_types" in data else 2)
        elif INNER.fullmatch(key) and value > 0:
            data[key] = min(value, 64)
        elif EXPERTS.fullmatch(key) and value > 8:
            data[key] = 8
        elif key in ("n_group", "topk_group", "first_k_dense_replace"):
            data[key] = min(value, 1)
        elif re.fullmatch(r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts", key):
            data[key] = min(value, 2)
        elif narrow and WIDTH.fullmatch(key):
            data[key] = min(value, narrow)
        elif heads_too and (HEADS.fullmatch(key) or key == "num_key_value_heads"):
            data[key] = min(value, 2)
    for key, value in data.items():
        if isinstance(value, list) and isinstance(layers, int) and len(value) == layers > 4:
            data[key] = value[: data["num_hidden_layers"]]
    return data


def configs(kind, name):
    """Those that build and are small enough, the smallest first."""
    whole = transformers.AutoConfig.for_model(kind)
    for data in (*(_shrink(whole.to_dict(), n, bool(n)) for n in (64, 256, 0)), whole.to_dict()):
        try:
            config = type(whole).from_dict(copy.deepcopy(data) | {"architectures": [name]})
            with torch.device("meta"):
                size = getattr(transformers, name)(copy.deepcopy(config)).num_parameters()
        except Exception:
            continue
        if size < MOST_PARAMETERS:
            yield config
