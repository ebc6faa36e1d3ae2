import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcli.errors import GradcliError
from gradcli.spec.model import Inputs, Plain, TensorSpec
from gradcli.spec.parse import build_spec, parse_argument
from gradcli.spec.shapes import parse_tensor

SPEC = "model: net.py:Net\nargs: {eps: 1e-5}\ninputs: [4x8]  # größe\noptimizer: {lr: 1e-3}\n"


def load(text, **flags):
    Path("spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return build_spec(Path("spec.yaml"), flags)


@given(
    st.lists(st.integers(0, 10**6), min_size=1, max_size=6),
    st.sampled_from(["x", "X", "×", ",", ", ", " x "]),
    st.sampled_from(["{}", "({})", "[{}]", " {} "]),
)
def test_a_shape_reads_the_same_however_it_is_typed(sizes, separator, frame):
    assert parse_tensor(frame.format(separator.join(map(str, sizes)))).shape == tuple(sizes)


@given(st.text("0123456789x:.,-=e intfloa()²", max_size=16))
def test_any_input_text_parses_or_is_refused_cleanly(text):
    try:
        assert parse_tensor(text).shape is not None
    except GradcliError as error:
        assert error.help


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4", TensorSpec((4,))),
        ("scalar", TensorSpec(())),
        ("4x8:long:0..10", TensorSpec((4, 8), "int64", (0, 10))),
        ("4:torch.float32:-1..1e-3", TensorSpec((4,), "float32", (-1, 0.001))),
    ],
)
def test_the_input_language(text, expected):
    assert parse_tensor(text) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_and_line_ends_do_not_matter(encoding):
    spec = load(SPEC.replace("\n", "\r\n").encode(encoding))
    assert spec == load(SPEC)
    assert (spec.args, spec.optimizer) == ({"eps": 1e-5}, {"lr": 1e-3})


def test_a_spec_pasted_from_a_page():
    assert load(f"```yaml\n{SPEC.replace(': ', ':' + chr(0xA0))}```\n") == load(SPEC)


def test_yaml_1_1_surprises_are_read_as_written():
    spec = load(
        "model: m\nargs: {a: off, b: 1:30, c: '1e-3', d: 010}\ninputs: [0x10]\nautocast: off"
    )
    assert spec.args == {"a": "off", "b": "1:30", "c": "1e-3", "d": 10}
    assert (spec.inputs.positional, spec.autocast) == ([TensorSpec((0, 10))], None)


def test_keywords_may_be_called_value_and_key():
    spec = load("model: m\ninputs: {query: 2x3, key: 2x3, value: 2x3, rate: {value: 0.5}}")
    shape = TensorSpec((2, 3))
    assert spec.inputs == Inputs(
        [], {"query": shape, "key": shape, "value": shape, "rate": Plain(0.5)}
    )


def test_flags_override_the_file_and_paths_follow_the_file(write):
    path = write("sub/s.yaml", "model: net.py:Net\nbatch: data.py:b\nargs: {a: 1, b: 2}\nseed: 3")
    spec = build_spec(path, {"args": {"b": 5}, "inputs": ["4"], "seed": "7"})
    assert (spec.model, spec.batch, spec.args, spec.seed) == (
        "sub/net.py:Net",
        None,
        {"a": 1, "b": 5},
        7,
    )


def test_a_resolved_spec_parses_back():
    spec = load(
        "model: m\ninputs: [[2x3, {value: null}], {a: {values: [1]}}, mask=4:bool]\n"
        "target: {shape: [], dtype: long}\nallow: [{code: unused, parameters: [a, b]}]"
    )
    assert load(json.dumps(spec.to_data())) == spec


@pytest.mark.parametrize(
    ("text", "value"),
    [("k=(3, 3)", (3, 3)), ("k=1e-5", 1e-5), ("k=false", False), ("k=relu", "relu")],
)
def test_arguments(text, value):
    assert parse_argument(text) == ("k", value)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model: m\ninptus: [4]", ["spec.yaml:2", "`inputs`"]),
        ("model: m\nseed: 1\nseed: 2", ["spec.yaml:3", "duplicate key `seed`", "line 2"]),
        ("model: m\nargs:\n\ta: 1", ["spec.yaml:3", "tab"]),
        ("model: m\ninputs:\n  - {shape: [2], dtpye: long}", ["spec.yaml:3", "`dtype`"]),
        ("model: m\ninputs: [{shpae: [2, 3]}]", ["`shape`"]),
        ("model: m\ninputs: [4:int8:0..300]", ["does not fit int8"]),
        ("model: m\ninputs: [{values: [[1], [1, 2]]}]", ["differ in length"]),
        ("model: m\nloss: cross_entorpy", ["`cross_entropy`"]),
        ("model: m\nseed: 1.5", ["whole number"]),
        ("model: m\nallow: [{code: unusde}]", ["`unused`"]),
        ("model: m\ninputs: [4]\nbatch: d.py:b", ["exclude each other"]),
        ("model: !!python/object/apply:os.getcwd []", ["unsupported tag"]),
        ("model: m\nargs: &a {x: *a}", ["nested more than 32"]),
        ("model: m\nargs: " + "[" * 5000, ["nested more than 32"]),
        (BOMB, ["aliases"]),
        ("#" * 2**21, ["1 MiB"]),
        ("", ["empty"]),
        ("seed: 1", ["no `model`"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_spec_is_refused_with_its_cause(text, words):
    with pytest.raises(GradcliError) as caught:
        load(text)
    assert all(word in str(caught.value) for word in words), str(caught.value)


def test_init_writes_a_spec_that_runs_and_never_overwrites(gradcli, net):
    Path("specs").mkdir()
    assert gradcli("init net.py:Net --arg width=4 --out specs/net.yaml").status == 0
    assert gradcli("inspect specs/net.yaml --format json").rows()["enc.bias"]["shape"] == [4]
    assert "already exists" in gradcli("init resnet18 --out specs/net.yaml").err
    assert "`Net`" in gradcli("init net.py:Nett").err
    assert load(gradcli("init resnet18 --input 1x3x64x64").out).model == "resnet18"
