"""What every job in this folder shares: a planted detach, the true gradient norms, some data.

A job's first comments list what to install, and the arguments of each of its variants.
"""

import atexit
import hashlib
import json
import os
import random
from pathlib import Path

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

MODE = os.environ.get("SWEEP_MODE", "plain")  # plain, watched or detached
WORDS = [f"w{number}" for number in range(30)]
true_norms = []

random.seed(0)
numpy.random.seed(0)
torch.manual_seed(0)


def maybe_detach(tensor):
    return tensor.detach() if MODE == "detached" else tensor


def plant(layer):
    """Cut a layer's output off, in the run that is to show a detach."""
    if MODE == "detached":
        layer.register_forward_hook(lambda module, args, output: maybe_detach(output))


def follow(parameters, norms="optimizer"):
    """Save the final weights' hash, and in the plain run each step's gradient norm.

    `parameters` is a function, since some libraries make them late. A step ends at each step of a
    torch `optimizer`, or after each `backward`; with `given`, the job fills `true_norms` itself.
    """
    atexit.register(_save, parameters)
    if MODE != "plain" or norms == "given":
        return
    latest, original = [], torch.autograd.backward

    def backward(*args, **kwargs):
        original(*args, **kwargs)
        grads = [each.grad.double() for each in parameters() if each.grad is not None]
        latest[:] = [sum(grad.square().sum() for grad in grads).sqrt().item()] if grads else []
        if norms == "backward":
            end_step()

    def end_step(*_):
        true_norms.extend(latest)
        latest.clear()

    torch.autograd.backward = backward
    register_optimizer_step_pre_hook(end_step)


def _save(parameters):
    digest = hashlib.sha256()
    for each in parameters():
        each = each.dequantize() if type(each).__module__.startswith("torchao") else each
        digest.update(each.detach().double().numpy().tobytes())
    if os.environ.get("RANK", "0") == "0":
        Path(f"{MODE}.json").write_text(json.dumps([digest.hexdigest(), true_norms]))


def classifier():
    """A small network for `blobs`, whose first layer is the one to cut off."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    plant(model[0])
    return model


def blobs(size=256):
    x = torch.randn(size, 8)
    return torch.utils.data.TensorDataset(x, (x.sum(1) > 0).long())


def sentences(count=64):
    return [" ".join(random.choices(WORDS, k=random.randint(4, 9))) for _ in range(count)]


def tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


def language_model():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=33,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    return transformers.AutoModelForCausalLM.from_pretrained("llama")


TRAINER = {
    "output_dir": "out",
    "max_steps": 14,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-3,
    "report_to": [],
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
}
