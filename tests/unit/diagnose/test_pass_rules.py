"""The rules of one pass, on traces written by hand. No torch is needed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from plain import FINE, NANS, ZEROS, Program, at

import gradcli.diagnose
from gradcli.diagnose.pass_rules import diagnose, nograph, roles
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.statements import Spread
from gradcli.diagnose.wording import sentences, word
from gradcli.facts.trace import (
    Disagreement,
    Failure,
    Memory,
    Overwrite,
    TensorSummary,
    UnregisteredTensor,
)


@pytest.fixture
def p():
    return Program()


def found(trace):
    causes = diagnose(Flow(trace))
    assert all(word(cause).message for cause in causes)
    return [(cause.code, cause.reasons[0], cause.stack and cause.stack[0].line) for cause in causes]


def test_missing_names_the_cut_the_dead_end_and_the_unused(p):
    x = p.op("")
    cut = p.op("detach", p.op("linear", x, p.weight("cut", "none")), cut="detached", line=20)
    p.op("linear", x, p.weight("aside", "none"), line=21)
    p.op("item", p.op("norm", p.weight("logged", "none", line=22), shape=()), cut="detached")
    assert found(p.trace(p.op("linear", cut, p.weight("head")))) == [
        ("detached", "cut.detached", 20),
        ("dead-end", "missing.dropped", 21),
        ("unused", "missing.unused-here", 22),
    ]


def test_a_number_that_comes_back_is_a_cut(p):
    number = p.op("item", p.weight("t", "none"), cut="detached", line=20)
    loss = p.op("div", p.weight("w"), entered=(number,))
    assert found(p.trace(loss)) == [("detached", "cut.detached", 20)]


@pytest.mark.parametrize(
    ("body", "reached"),
    [
        ("a = ESCAPE\nb = 2 * a\nuse(b)", True),
        ("a = ESCAPE\na = other\nuse(a)", False),
        ("a = ESCAPE\nif rare: a = other\nuse(a)", True),
        ("d['loss'] = ESCAPE\npass\nuse(d['gain'])", False),
        ("d['gain'] = ESCAPE\npass\nuse(d.get('gain'))", True),
        ("log.append(ESCAPE)\npass\nuse(log[-1])", True),
        ("self.seen = ESCAPE\npass\nuse(self.layer(x))", False),
    ],
)
def test_a_number_is_followed_through_statements_in_their_order(body, reached):
    spread = Spread(1)
    spread.follow(ast.parse(body).body, set())
    assert (3 in spread.lines) == reached


def test_a_nan_is_placed_where_it_is_born(p):
    born = p.op("log", p.weight("w", "non-finite"), summary=NANS, line=20)
    loss = p.op("sum", born, summary=NANS)
    p.sends(loss, FINE, FINE), p.sends(born, FINE, NANS)
    assert found(p.trace(loss, float("nan"))) == [("non-finite", "nonfinite.forward", 20)]


def test_a_flat_op_blocks_the_gradient(p):
    flat = p.op("round", p.weight("w", "zero"), line=20)
    p.sends(flat, FINE, ZEROS)
    assert found(p.trace(flat)) == [("zero-gradient", "zero.step", 20)]


@pytest.mark.parametrize(
    ("gate", "reason"), [("ok", "zero.factor-starts"), ("frozen", "zero.operand")]
)
def test_a_zero_factor_passes_if_a_parameter_moves_it(p, gate, reason):
    factor = p.op("rsub", p.weight("gate", gate), summary=ZEROS)
    product = p.op("mul", factor, p.weight("w", "zero"), line=20)
    p.sends(product, FINE, FINE, ZEROS), p.sends(factor, FINE, FINE)
    assert found(p.trace(product))[-1] == ("zero-gradient", reason, 20)


@pytest.mark.parametrize(("then", "alarms"), [("mean", 1), ("einsum", 0), ("some_new_op", 0)])
def test_a_broadcast_is_meant_if_an_op_reads_it_as_a_matrix(p, then, alarms):
    prediction = p.op("linear", p.op(""), p.weight("w"), shape=(8, 1))
    gaps = p.op("sub", prediction, p.op("", shape=(8,)), shape=(8, 8), line=20)
    loss = p.op("sum", p.op(then, gaps, shape=(8,)), shape=())
    assert found(p.trace(loss)) == [("loss-broadcast", "broadcast.pairs", 20)] * alarms


@pytest.mark.parametrize(
    ("sizes", "codes"),
    [([1e-8, 1e-6, 1e-4, 1e-2, 1], ["vanishing"]), ([1e-8, 1, 1], []), ([1e9, 1e9], ["exploding"])],
)
def test_scale_needs_a_steady_fall_or_a_huge_gradient(p, sizes, codes):
    h = p.op("")
    for index, size in enumerate(sizes):
        h = p.op("linear", h, p.weight(f"{index}.weight", size))
    assert [each[0] for each in found(p.trace(h))] == codes


@pytest.mark.parametrize(("shape", "alarms"), [((2, 2), 1), ((), 0)])
def test_a_stray_tensor_should_train_unless_it_only_starts_a_sum(p, shape, alarms):
    value = p.op("", shape=shape, requires_grad=True, leaf=True)
    unregistered_tensor = UnregisteredTensor("extra", value, "extra", "Tensor", at(20), "tensor")
    trace = p.trace(
        p.op("add", value, p.weight("w"), shape=shape), unregistered=[unregistered_tensor]
    )
    assert found(trace) == [("unregistered", "stray.tensor", 20)] * alarms


def test_a_bare_tensor_is_data_if_a_model_is_called_with_it(p):
    passed, read = p.op("", requires_grad=True, leaf=True), p.op("", requires_grad=True, leaf=True)
    flow = Flow(p.trace(p.op("mul", read, p.op("neg", passed, argument=True))))
    assert (roles.is_data(flow, passed), roles.is_data(flow, read)) == (True, False)


@pytest.mark.parametrize(
    ("intent", "reason"), [("", "custom.differs"), ("surrogate", "custom.meant")]
)
def test_a_custom_backward_that_differs(p, intent, reason):
    weight = p.weight("w")
    wrong = Disagreement("Cube", at(20), "x", weight, 1.0, 3.0, intent)
    assert found(p.trace(weight, disagreements=[wrong])) == [("wrong-backward", reason, 20)]


def test_a_backward_that_raises_is_traced_to_the_write(p):
    saved = p.op("exp", p.weight("w", "none"), memory=Memory([Overwrite(9, "mul_", at(20), 1)]))
    p.sends(saved, TensorSummary(4, 0))
    message = "modified by an inplace operation: is at version 1; expected version 0"
    trace = p.trace(saved, failure=Failure(message, at(30), p.nodes[0]))
    assert found(trace) == [("in-place", "raised.write", 20)]


def test_a_loss_with_no_graph_because_gradients_are_off(p):
    p.weight("w", "none")
    flow = Flow(p.trace(p.op(""), has_graph=False, switched_off=at(20)))
    (cause,) = nograph.causes(flow, diagnose(flow), trained={"w"})
    assert (cause.code, cause.stack, cause.subjects) == ("no-grad", at(20), ("w",))


def test_the_rules_and_the_table_name_the_same_reasons():
    groups = sentences().keys() - {"ops", "headlines"}
    source = "".join(path.read_text() for path in Path(gradcli.diagnose.__path__[0]).rglob("*.py"))
    named = set(re.findall(rf'"((?:{"|".join(groups)})\.[a-z-]+)"', source))
    assert named == {f"{group}.{name}" for group in groups for name in sentences()[group]}


def test_judging_imports_no_torch():
    code = "import plain, sys; plain.Run('w').verdict(); sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
    )
