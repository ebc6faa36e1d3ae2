"""`diff` of two models or two settings, and `--expect` of a dimension."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcli as api

MODELS = """
import torch.nn.functional as F
class Forgets(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()
    @staticmethod
    def backward(ctx, grad):
        return grad
class Net(nn.Module):
    def __init__(self, way="fused", drop=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.way, self.drop = way, drop
    def normed(self, x):
        if self.way == "fused":
            return self.norm(x)
        centred = x - x.mean(-1, keepdim=True)
        spread = x.var(-1, keepdim=True, unbiased=self.way == "variance")  # variance
        return centred * (spread + 1e-5).rsqrt() * self.norm.weight + self.norm.bias
    def forward(self, x):
        way, (B, T, _) = self.way, x.shape
        q, k, v = (t.reshape(B, T, 2, 4).transpose(1, 2) for t in self.qkv(self.normed(x.exp() * self.out.bias)).chunk(3, -1))
        if way == "fused":
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            later = torch.ones(T, T, dtype=torch.bool).triu(2 if way == "mask" else 1)
            scores = q @ k.mT / 2
            scores = scores.masked_fill(later, -torch.inf)  # mask
            weights = scores.softmax(-1)
            weights = weights.detach() if way == "detach" else weights  # detach
            y = weights @ v
        y = y.reshape(B, T, 8) if way == "heads" else y.transpose(1, 2).reshape(B, T, 8)  # heads
        y = F.dropout(y, self.drop) if way == "fused" else F.dropout(y.mT.contiguous(), self.drop).mT
        y = Forgets.apply(y) if way == "function" else y.tanh()  # function
        way == "hook" and y.register_hook(lambda grad: grad.clamp(min=0))  # hook
        return F.gelu(self.out(y), approximate="tanh" if way == "gelu" else "none")  # gelu
"""


@pytest.fixture
def diff(gradcli, write):
    write("m.py", MODELS)
    return lambda flags: gradcli(f"diff m.py:Net --input 3x5x8 --check --format json {flags}")


@pytest.mark.parametrize("way", ["variance", "mask", "heads", "gelu", "detach", "function", "hook"])
def test_two_models_part_at_the_line(diff, way):
    result = diff(f"--vs args.way={way}")
    found = result.json["divergence"]
    assert result.status == 1 and found["b"]["source"].endswith(f"# {way}") and found["a"]
    assert found["phase"] == ("backward" if way in ("detach", "function", "hook") else "forward")


@pytest.mark.parametrize(
    "flags",
    [
        "--vs args.way=plain",
        "--vs args.way=plain --arg drop=0.2",
        "--vs dtype=float64",
        "--vs autocast=bfloat16",
        "--vs autocast=float16",
        "--vs compile=aot_eager",
        "--vs accumulate=3 --loss mean",
        "--vs accumulate=2 --loss mean",  # into two samples and one
        "--vs accumulate=2",
    ],
)
def test_noise_is_no_difference(diff, flags):
    result = diff(flags)
    assert (result.status, result.json["divergence"], result.json["factor"]) == (0, None, None)


def test_another_rate_of_dropout_and_an_explicit_tolerance_are_differences(diff):
    assert diff("--arg drop=0.2 --vs args.drop=0.3").status == 1
    assert diff("--vs args.way=plain --rtol 1e-9").status == 1
    assert diff("--vs args.way=gelu --rtol 0.1").status == 0


def test_a_constant_factor_is_named(diff):
    result = diff("--vs accumulate=3 --loss sum").json
    assert result["factor"] == pytest.approx(1 / 3) and "0.3333 times" in result["verdict"]
    assert result["differences"] == []


def test_random_numbers_are_blamed_in_a_model_that_draws_some():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn(2))

    result = api.diff(Noisy(2, 2), None, torch.ones(4, 2), loss="mean", vs={"accumulate": 2})
    assert "random numbers" in result.differences[0]


def test_a_nan_in_both_outputs_is_no_difference():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x), torch.full((2,), torch.nan)

    assert not api.diff(Net(4, 2), Net(4, 2), torch.randn(3, 4), output=0).differs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtol": -1}, "negative"),
        ({"lockstep": True}, "need `run`"),
        ({"a": nn.Linear}, "is a class"),
        ({"b": torch.ones(2)}, "the other model"),
        ({"a": None, "b": None, "run": "a.py", "rtol": 0.1}, "no tolerance"),
    ],
)
def test_the_api_refuses_what_it_cannot_honour(options, message):
    with pytest.raises(api.GradcliError, match=message):
        api.diff(**{"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)} | options)


def test_a_model_that_cannot_be_copied_gets_a_remedy():
    model = nn.Linear(2, 2)
    model.computed = 2 * model.weight
    with pytest.raises(api.GradcliError, match="cannot be copied"):
        api.diff(model, None, torch.ones(2, 2), vs={"dtype": "float64"})


def test_saved_reports_say_how_their_settings_differ(gradcli, net):
    inspect = "inspect net.py:Net --input 4x8 --out"
    gradcli(f"{inspect} sgd.json --steps 2 --lr 0.1")
    gradcli(f"{inspect} adam.json --steps 2 --optimizer adam --lr 0.01")
    gradcli(f"{inspect} one.json")
    assert gradcli("diff sgd.json adam.json --format json").json["differences"] == [
        "optimizer differs: SGD against Adam",
        "learning rate differs: 0.1 against 0.01",
    ]
    assert gradcli("diff sgd.json one.json --check").status == 0

    report = json.loads(Path("one.json").read_text())
    for rate in "12":
        report["source"]["script"] = f"train.py {'--flag ' * 20}--lr {rate}"
        Path(f"{rate}.json").write_text(json.dumps(report))
    (note,) = gradcli("diff 1.json 2.json --format json").json["differences"]
    assert "--lr 1 against ..." in note and note.endswith("--lr 2")


def test_a_kink_that_rounding_crosses_is_no_difference():
    class Net(nn.Linear):
        shift = 0.0

        def forward(self, x):
            return (x * self.weight + self.shift).relu() + 1

    a, b = Net(4, 1, bias=False), Net(4, 1, bias=False)
    a.weight.data.fill_(0), b.weight.data.fill_(0)
    b.shift = 1e-9
    result = api.diff(a, b, torch.ones(2, 4))
    assert not result.differs and "kink" in result.differences[0]


def test_renamed_weights_are_paired_and_others_refused():
    a = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6))
    b = nn.Sequential(nn.Linear(4, 6), nn.Identity(), nn.Linear(6, 6), nn.Linear(6, 6))
    own = {name: each.clone() for name, each in b.state_dict().items()}
    result = api.diff(a, b, torch.randn(3, 4))
    assert not result.differs and result.pairs["1.weight"] == "2.weight"
    assert "the two models agree" in repr(result) and all(
        each.grad is None for each in b.parameters()
    )
    assert all(torch.equal(own[name], each) for name, each in b.state_dict().items())
    with pytest.raises(api.GradcliError, match=r"only in a: `1\.weight: 6x6`"):
        api.diff(a, nn.Sequential(nn.Linear(4, 6)), torch.randn(3, 4))
    assert api.diff(
        a, None, torch.randn(4, 4), loss="sum", vs={"accumulate": 2}
    ).factor == pytest.approx(0.5)


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_each_format_has_the_place(diff, format):
    assert "none" in diff(f"--vs args.way=gelu --format {format}").out.partition("m.py:38")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vs way=plain", "write args.way="),
        ("--vs accumulate=9", "cannot be split"),
        ("--vs dtype=float64 --passes 2", "one pass"),
        ("--steps 0 1 --expect frozen=out.*", "does not judge"),
        ("--vs compile=nope", "unknown backend"),
        ("--vs dtype=int8", "a floating dtype"),
        ("--vs dtype", "not KEY=VALUE"),
        ("", "diff takes two models"),
    ],
)
def test_bad_flags_exit_2(diff, flags, message):
    result = diff(flags)
    assert result.status == 2 and message in result.err


def test_saved_reports_ignore_a_gradient_that_is_all_noise_and_refuse_damage(gradcli, write):
    write("m.py", MODELS)
    for way in ("fused", "plain"):
        gradcli(f"inspect m.py:Net --input 3x5x8 --arg way={way} --out {way}.json --save-grads")
    assert gradcli("diff fused.json plain.json --check").status == 0
    dump = Path("plain.safetensors")
    dump.write_bytes(dump.read_bytes()[:-8] + b"\xff" * 8)
    result = gradcli("diff fused.json plain.json --check")
    assert result.status == 2 and "damaged" in result.err


@pytest.mark.parametrize(("way", "status"), [("fused", 0), ("plain", 0), ("mask", 1), ("heads", 1)])
def test_the_future_is_followed_to_its_op(gradcli, write, way, status):
    write("m.py", MODELS)
    flags = f"--arg way={way} --arg drop=0.1 --expect causal=1 --expect independent=0"
    result = gradcli(f"check m.py:Net --input 3x6x8 {flags} --format json")
    found = [(f["code"], f["location"]["source"].split("# ")[1]) for f in result.json["findings"]]
    assert (result.status, found) == (status, [("future-leak", way)] * status)


def test_a_missing_batch_first_is_found_on_token_ids():
    def model(**options):
        layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
        return nn.Sequential(nn.Embedding(20, 8), layer, nn.BatchNorm1d(6))

    tokens = torch.randint(20, (4, 6))
    (found,) = api.inspect(model(), tokens, expect=["independent=0"]).failures()
    assert found.code == "batch-mixing" and "batch_first" in found.help
    report = api.inspect(model(batch_first=True), tokens, expect={"independent": 0})
    assert not report.failures() and "batch normalisations" in str(report.skipped)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check net.py --input 1x8 --expect independent=0", "needs 2 or more"),
        ("check net.py --input 4x8 --expect causal=1", "no output has"),
        ("check net.py --input 4x8 --expect causal=last", "causal=DIM"),
        ("run --expect causal=1 net.py", "was not checked"),
    ],
)
def test_an_expectation_that_checks_nothing_exits_2(gradcli, net, line, message):
    result = gradcli(line)
    assert result.status == 2 and message in result.err


def test_hub_models(gradcli):
    import transformers

    small = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    transformers.LlamaConfig(
        vocab_size=50, architectures=["LlamaForCausalLM"], **small
    ).save_pretrained("llama")
    transformers.GPT2Config(
        n_layer=2, n_embd=24, vocab_size=50, architectures=["GPT2LMHeadModel"]
    ).save_pretrained("gpt")
    transformers.ViTConfig(
        image_size=32, architectures=["ViTForImageClassification"], **small
    ).save_pretrained("vit")
    assert gradcli("diff hf:llama --vs args.attn_implementation=eager --check").status == 0
    result = gradcli("diff hf:llama --vs args.hidden_act=relu --out d.json")
    found = json.loads(Path("d.json").read_text())["divergence"]
    assert (found["op_a"][:6], found["op_b"][:6]) == ("`silu`", "`relu`"), result.out
    for flags in ("hf:llama --expect causal=1", "hf:gpt --expect causal=1", "hf:vit", "resnet18"):
        assert gradcli(f"check {flags} --expect independent=0 --fail-on warning").status == 0


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("home", "imports", "names"),
    [
        ("pkg/", "from .act import act", "old/pkg/model.py:Net pkg/model.py:Net"),
        ("pkg/", "from pkg.act import act", "pkg/model.py:Net old/pkg/model.py:Net"),
        ("pkg/", "from pkg.act import act", "old/pkg/model.py:Net pkg.model:Net"),
        ("", "from act import act", "old/model.py:Net model.py:Net"),
    ],
)
def test_two_checkouts_each_run_their_own_code(gradcli, write, home, imports, names, lazy):
    for root, act in (("old/", "tanh"), ("", "sigmoid")):
        home and write(f"{root}{home}__init__.py", "")
        write(f"{root}{home}act.py", f"def act(x):\n    return x.{act}()")
        source = f"""
        {"" if lazy else imports}
        class Net(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Linear(4, 4))
            def forward(self, x):
                {imports if lazy else ""}
                return act(self[0](x))
        """
        write(f"{root}{home}model.py", source)
    found = gradcli(f"diff {names} --input 3x4 --format json").json["divergence"]
    assert {found["a"]["file"], found["b"]["file"]} == {f"{home}act.py", f"old/{home}act.py"}


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.body, self.last, self.inner = nn.Linear(4, 4), nn.Linear(4, 4), inner
        nn.init.zeros_(self.last.weight)

    def forward(self, x):
        return x + self.last(self.inner(self.body(x)))


def test_weights_that_start_at_zero_hide_nothing():
    x, a = torch.randn(3, 4), Gated(lambda h: h.tanh())
    assert not api.diff(a, Gated(lambda h: 2 * (2 * h).sigmoid() - 1), x).differs
    assert api.diff(a, Gated(lambda h: h.tanh().detach() + 0 * h), x).divergence.phase == "backward"
    mixing = Gated(lambda h: h + h.mean(0))
    assert [f.code for f in api.inspect(mixing, x, expect=["independent=0"]).failures("error")] == [
        "batch-mixing"
    ]
    assert not a.last.weight.any() and not mixing.last.weight.any()


def test_gradients_that_are_all_zero_do_not_agree():
    a, b = (nn.Sequential(nn.Linear(4, 4), nn.Threshold(100, 1)) for _ in range(2))
    with pytest.raises(api.GradcliError, match="nothing was compared"):
        api.diff(a, b, torch.randn(3, 4))


def test_dropout_is_no_difference_under_accumulation():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Linear(8, 2))
    assert not api.diff(model, None, torch.randn(4, 8), vs={"accumulate": 2}).differs
