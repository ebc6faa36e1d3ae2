import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gradcli.report.codec import load_report, report_data

SAMPLES = Path(__file__).parents[2] / "data"


@pytest.fixture
def save(gradcli, net):
    def save(name, flags=""):
        result = gradcli(f"inspect net.py --input 4x8 --out {name}.json {flags}")
        assert result.status == 0, result.err
        return result

    return save


def changes(result):
    return {row["name"]: row["change"] for row in result.json["parameters"]}


def test_version_1_files_open_whole(gradcli):
    path = SAMPLES / "report-v1.json"
    saved = json.loads(path.read_text())
    for step in saved["steps"]:
        step["segment"] = 0
        for row in step["tensors"]:
            row["value"] = None
        for row in step["parameters"]:
            row.update(update_ratio=None, lr=None)  # a field that it lacks is null
    assert report_data(load_report(path)) == saved
    rows = gradcli("diff --format json", f"{path}@0", path).json["parameters"]
    assert [row["name"] for row in rows if row["cosine"] is not None] == [
        "head.bias",
        "head.weight",
    ]
    assert gradcli("check", SAMPLES / "spec-v1.yaml").status == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_show_prints_what_inspect_printed(gradcli, save, encoding):
    printed = save("a", "--arg cut=true --watch hidden --steps 2 --values").out
    Path("net.py").unlink()
    Path("a.json").write_text(Path("a.json").read_text(), encoding=encoding, newline="\r\n")
    assert gradcli("show a.json").out == printed


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: '{"a": 1}', "not a gradcli report"),
        (lambda text: "name,norm", "not a gradcli report"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: text.replace('"status": "ok"', '"status": 3'), "damaged"),
    ],
)
def test_a_bad_report_says_what_it_is(gradcli, save, damage, word):
    save("a")
    Path("a.json").write_text(damage(Path("a.json").read_text()))
    result = gradcli("show a.json")
    assert result.status == 2 and word in result.err


def test_cosines_agree_with_float64_in_both_forms(gradcli, save):
    save("a", "--steps 3 --lr 0.1 --save-grads")
    saved = gradcli("diff a.json@0 a.json@3 --format json").json["parameters"]
    direct = gradcli("diff net.py --input 4x8 --lr 0.1 --steps 0 3 --format json").json[
        "parameters"
    ]
    tensors = load_file("a.safetensors")
    assert saved == direct and saved[-1]["change"] == "same" and saved[0]["change"] == "changed"
    for row in saved:
        a, b = (tensors[row["name"] + suffix].double().flatten() for suffix in ("", "@3"))
        assert row["cosine"] == pytest.approx((a @ b / a.norm() / b.norm()).item(), abs=1e-12)
        assert row["max_abs_diff"] == (a - b).abs().max().item()
        assert row["norm_b"] == pytest.approx(b.norm().item())


def test_kinds_of_change_and_findings(gradcli, save):
    save("a"), save("cut", "--arg cut=true"), save("wide", "--arg width=9 --seed 1")
    lost = gradcli("diff a.json cut.json --check --format json")
    assert lost.status == 1 and list(changes(lost).values()) == ["lost", "lost", "same", "same"]
    assert [found["code"] for found in lost.json["new_findings"]] == ["detached"]
    back = gradcli("diff cut.json a.json")
    assert back.status == 0 and "2 gained a gradient" in back.out and "resolved" in back.out
    wide = gradcli("diff a.json wide.json").out
    assert wide.startswith("note: seed differs") and "reshaped 8x8 to 9x8" in wide
    same = gradcli("diff a.json a.json --check")
    assert (
        same.status == 0 and "same gradient statistics" in same.out and "identical" not in same.out
    )


def test_renamed_parameters(gradcli, save):
    save("a")
    text = Path("a.json").read_text()
    Path("b.json").write_text(
        text.replace('"name": "', '"name": "module._orig_mod.').replace("head.bias", "new")
    )
    result = changes(gradcli("diff a.json b.json --format json"))
    assert (result["enc.weight"], result["head.bias"], result["new"]) == (
        "same",
        "removed",
        "added",
    )
    Path("c.json").write_text(text.replace('"name": "', '"name": "other'))
    assert gradcli("diff a.json c.json").status == 2


@pytest.mark.parametrize("tensors", ["", "--save-grads"])
def test_tolerance_flipped_signs_and_nan(gradcli, write, tensors):
    write(
        "m.py",
        "class M(nn.Linear):\n    def forward(self, x): return self.weight * x\nm = M(2, 1, False)",
    )
    for name, x in {
        "a": [1, -1],
        "flipped": [-1, 1],
        "near": [1.001, -1],
        "nan": [torch.nan, 1],
    }.items():
        torch.save(torch.tensor(x).float(), "x.pt")
        gradcli(f"inspect m.py --input x.pt --loss sum --out {name}.json {tensors}")
    pairs = [
        "a.json flipped.json",
        "a.json near.json",
        "a.json near.json --rtol 0.01",
        "a.json near.json --atol 0.01",
        "nan.json nan.json --atol 9",
    ]
    assert [gradcli(f"diff --check {pair}").status for pair in pairs] == [1, 1, 0, 0, 1]


def test_foreign_or_cut_tensors_are_refused(gradcli, save):
    save("a", "--save-grads"), save("b", "--save-grads --seed 1")
    whole = Path("b.safetensors").read_bytes()
    Path("b.safetensors").write_bytes(whole[:-4])
    assert "truncated" in gradcli("diff a.json b.json").err
    Path("a.safetensors").write_bytes(whole)
    assert "belongs to another report" in gradcli("diff a.json b.json").err
    assert "no step 4" in gradcli("diff a.json@4 a.json").err


@pytest.mark.parametrize(
    "make",
    [
        lambda path: save_file({"weight": torch.ones(2)}, path),
        lambda path: save_file({"weight": torch.ones(2)}, path, {"format": "pt"}),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path: path.symlink_to("net.py"),
    ],
)
def test_a_file_that_gradcli_did_not_write_is_never_replaced(gradcli, net, make):
    make(path := Path("best.safetensors"))
    before = path.read_bytes()
    result = gradcli("inspect net.py --input 4x8 --out best.json --save-grads")
    assert result.status == 2 and "would overwrite best.safetensors" in result.err
    assert path.read_bytes() == before and not Path("best.json").exists()


def test_a_checkpoint_that_the_model_saves_meanwhile_is_kept(gradcli, net):
    net.write_text(net.read_text() + "open('best.safetensors', 'w').write('mine')")
    assert gradcli("inspect net.py --input 4x8 --out best.json --save-grads").status == 2
    assert Path("best.safetensors").read_text() == "mine"


def test_its_own_gradient_file_is_replaced(gradcli, save):
    save("a", "--save-grads"), save("a", "--save-grads --seed 1")
    assert "same gradients" in gradcli("diff a.json a.json").out
