import copy
import sys
from pathlib import Path

import pytest
import shrunk
import torch
import transformers as hf

from gradcli.load.hub import search as hub_search
from gradcli.load.hub.probing import attempt

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = hf.BertConfig(**TEXT, intermediate_size=32)
SPEECH = {
    "d_model": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_mel_bins": 8,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
VISION = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
MODELS = {
    "GPT2LMHeadModel": hf.GPT2Config(**TEXT, bos_token_id=1, eos_token_id=2),
    "BertForMaskedLM": BERT,
    "BertForSequenceClassification": BERT,
    "BertForTokenClassification": BERT,
    "BertForQuestionAnswering": BERT,
    "T5ForConditionalGeneration": hf.T5Config(
        vocab_size=50, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    ),
    "ViTForImageClassification": hf.ViTConfig(**VISION),
    "CLIPModel": hf.CLIPConfig(
        text_config=TEXT | {"bos_token_id": 1, "eos_token_id": 2}, vision_config=VISION
    ),
    "WhisperForConditionalGeneration": hf.WhisperConfig(
        vocab_size=50, max_source_positions=20, **SPEECH, **TOKENS
    ),
    "Wav2Vec2ForCTC": hf.Wav2Vec2Config(**TEXT, conv_dim=[8] * 7, layerdrop=0.5),
}
LORA = """
import peft, transformers
def build(input_gradients):
    config = transformers.LlamaConfig(**{text}, intermediate_size=16, use_cache=False)
    model = transformers.LlamaForSequenceClassification(config)
    model.gradient_checkpointing_enable({{"use_reentrant": True}})
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    if not input_gradients:
        model.get_input_embeddings()._forward_hooks.clear()
    return model
"""


@pytest.mark.parametrize("name", MODELS)
def test_a_hub_model_needs_no_flags_and_uses_its_own_loss(gradcli, name):
    getattr(hf, name)(MODELS[name]).save_pretrained("model")
    result = gradcli("check hf:model --fail-on warning --format json")
    assert result.status == 0, result.err[-500:] + str(result.out and result.json["findings"])
    assert name in result.json["source"]["model"] and "own" in result.json["source"]["loss"]


def test_lora_is_clean_and_its_checkpoint_bug_is_named(gradcli, write):
    write("lora.py", LORA.format(text=TEXT))
    command = (
        "check lora.py:build --input input_ids=1x8:int64:3..50 --fail-on warning --format json"
    )
    assert gradcli(f"{command} --arg input_gradients=true").status == 0
    found = gradcli(f"{command} --arg input_gradients=false").json["findings"][0]
    assert (found["code"], len(found["subjects"])) == ("no-grad", 8)
    assert "use_reentrant=False" in found["help"]


def test_a_cut_is_found_in_a_7b_config_on_meta(gradcli, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x))

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    hf.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained("llama")
    result = gradcli("check hf:llama --device meta --format json")
    (found,) = result.json["findings"]
    assert (found["code"], len(found["subjects"]), len(result.rows())) == ("detached", 32, 291)
    assert found["location"]["line"] == forward.__code__.co_firstlineno + 1


def test_remote_code_runs_only_when_asked_for(gradcli, write, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    write(
        "own/config.json",
        '{"model_type": "own", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}',
    )
    write(
        "own/code.py",
        """
        import transformers
        open("ran", "w").close()
        class Config(transformers.PretrainedConfig):
            model_type, vocab_size = "own", 9
        class Model(transformers.PreTrainedModel):
            config_class = Config
            def __init__(self, config):
                super().__init__(config)
                self.embed = nn.Embedding(9, 2)
            def forward(self, input_ids):
                return self.embed(input_ids).detach()
        """,
    )
    assert "--trust-remote-code" in gradcli("check hf:own").err and not Path("ran").exists()
    trusted = gradcli("check hf:own --trust-remote-code --device meta")
    assert "error[detached]" in trusted.out and "code.py:13" in trusted.out, trusted.err


def test_timm(gradcli, monkeypatch):
    result = gradcli("check timm:resnet18 --fail-on warning --format json")
    assert result.status == 0 and result.findings == [("zero-gradient", "info")]
    assert "`resnet18`" in gradcli("check timm:resnet81").err
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "gradcli[timm]" in gradcli("check timm:resnet18").err


FAMILIES = "bart detr dinov2 git gemma3_text llava longformer phimoe qwen2_vl segformer speech_to_text switch_transformers"


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FAMILIES.split())
def test_each_family_runs_with_no_false_alarm(gradcli, kind):
    next(shrunk.configs(kind, shrunk.classes()[kind])).save_pretrained("model")
    result = gradcli("check hf:model --fail-on warning --format json")
    assert result.status == 0, result.err[-500:] + str(result.out and result.json["findings"])
    assert "own" in result.json["source"]["loss"]
    assert ("pixel_values" in result.json["source"]["input"]) == (
        kind in ("detr", "dinov2", "git", "llava", "qwen2_vl", "segformer")
    )


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
OTHERS = {
    "BertForMultipleChoice": lambda: BERT,
    "BertForPreTraining": lambda: BERT,
    "Dinov2Model": lambda: hf.Dinov2Config(**VISION),
    "ASTForAudioClassification": lambda: hf.ASTConfig(**SMALL, max_length=40, num_mel_bins=32),
    "EncodecModel": lambda: hf.EncodecConfig(num_filters=4, hidden_size=8, codebook_size=8),
    "BlipForConditionalGeneration": lambda: hf.BlipConfig(text_config=SMALL, vision_config=VISION),
    "OwlViTModel": lambda: hf.OwlViTConfig(text_config=SMALL, vision_config=VISION),
    "PatchTSTForPrediction": lambda: hf.PatchTSTConfig(d_model=16, num_hidden_layers=1),
    "Gemma3ForConditionalGeneration": lambda: hf.Gemma3Config(
        text_config=TEXT | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8},
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4, image_token_index=49, boi_token_index=48, eoi_token_index=47,
    ),
}  # fmt: skip


@pytest.mark.thorough
@pytest.mark.parametrize("name", OTHERS)
def test_other_heads_need_no_input(gradcli, name):
    config = copy.deepcopy(OTHERS[name]())
    config.architectures = [name]
    config.save_pretrained("model")
    result = gradcli("check hf:model --format json")
    assert result.status == 0, result.err[-500:] + str(result.out and result.json["findings"])
    assert name == "EncodecModel" or "none" not in {row["status"] for row in result.rows().values()}


def test_a_trial_pass_may_enter_a_mode_of_its_own():
    def forward():
        with torch.device("meta"):
            return torch.ones(1)

    assert attempt(torch.nn.Identity(), forward).is_meta


def test_a_real_fault_of_a_published_model_stays(gradcli):
    name = "SwiftFormerForImageClassification"
    hf.SwiftFormerConfig(image_size=64, depths=[1] * 4, architectures=[name]).save_pretrained("m")
    found = gradcli("check hf:m --format json").json["findings"][0]
    assert (found["severity"], found["subjects"][0][-3:]) == ("warning", "w_g")


def test_config_arguments(gradcli):
    config = hf.Qwen2Config(**TEXT, intermediate_size=16, num_key_value_heads=2)
    config.save_pretrained("model")
    flags = "--arg dtype=bfloat16 --arg attn_implementation=eager --arg num_hidden_layers=3"
    rows = gradcli(f"inspect hf:model {flags} --format json").rows()
    assert rows["layers.2.mlp.up_proj.weight"]["dtype"] == "bfloat16"


def test_an_input_that_never_fits_is_named(gradcli, monkeypatch):
    next(shrunk.configs("git", "GitForCausalLM")).save_pretrained("model")
    assert not any("without" in n for n in gradcli("check hf:model --format json").json["skipped"])
    monkeypatch.setattr("transformers.models.git.modeling_git.GitVisionModel.forward", None)
    result = gradcli("check hf:model --format json")
    assert any("without `pixel_values`" in note for note in result.json["skipped"])


def test_a_loss_that_needs_a_package_says_so(gradcli, monkeypatch):
    def loss(*args, **kwargs):
        raise ImportError("\nIts matcher requires scipy. You can install it.")

    monkeypatch.setattr(hf.ViTForImageClassification, "loss_function", loss)
    hf.ViTConfig(**VISION, architectures=["ViTForImageClassification"]).save_pretrained("model")
    report = gradcli("check hf:model --format json").json
    assert "the model's own loss was not used: Its matcher requires scipy" in report["skipped"]


@pytest.mark.thorough
def test_a_larger_batch_is_tried_only_if_it_fits(gradcli, monkeypatch):
    sizes, draw = [], hub_search.Inputs.draw
    monkeypatch.setattr(hub_search.Inputs, "draw", lambda s, n=2: sizes.append(n) or draw(s, n))
    name = "SwiftFormerForImageClassification"
    hf.SwiftFormerConfig(image_size=64, depths=[1] * 4, architectures=[name]).save_pretrained("m")
    gradcli("check hf:m")
    assert max(sizes) == 16
    sizes.clear()
    monkeypatch.setattr("gradcli.load.devices.memory", lambda: 1 << 20)
    assert "zero-gradient" in gradcli("check hf:m").out and max(sizes) == 2


def test_a_vocabulary_of_only_special_tokens_is_used_whole(gradcli):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    hf.GPT2Config(**TEXT | tokens | {"vocab_size": 3}).save_pretrained("model")
    assert gradcli("check hf:model").status == 0
