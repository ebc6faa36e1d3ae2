"""Each threshold of the rules on what a loss function is given, from both sides."""

from plain import Program, Run
from plain_learning import codes, reasons, sample, train

from gradcli.diagnose.pass_rules import diagnose
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import events
from gradcli.facts.trace import TensorSummary


def test_highest_log_probability_is_a_hundredth():
    def found(highest):
        p = Program()
        summary = TensorSummary(4, 0, 0, 0, -5.0, highest)
        scores = p.op("linear", p.op(""), p.weight("w"), summary=summary)
        loss = p.op("nll_loss", scores, p.op("", floating=False), shape=())
        return [(cause.code, cause.reasons[0]) for cause in diagnose(Flow(p.trace(loss)))]

    assert found(0.0099) == []
    assert found(0.0101) == [("loss-argument", "labels.not-log")]


def test_same_tokens_are_ninety_nine_labels_in_a_hundred():
    def found(two_ahead):
        return reasons(train([1.0] * 3, classes=10, token_matches=[(0.1, 0.1, two_ahead)]))

    assert found(0.989) == set()
    assert found(0.991) == {"labels.shifted-twice"}


def test_copied_loss_is_a_fifth_of_the_first():
    def found(last):
        return reasons(train([1.0, 0.5, last], classes=10, token_matches=[(1.0, 0.1, 0.1)]))

    assert found(0.19) == {"labels.unshifted"}
    assert found(0.21) == set()


def test_uneven_labels_are_a_quarter_more_in_one_micro_batch():
    def found(*micro_batches):
        run = Run("w")
        for _ in range(3):
            for labels in micro_batches:
                weights = {"lowest_weight": 1 / labels, "highest_weight": 1 / labels}
                run.backward()
                mean = sample(1.0, classes=10, labels=labels, **weights)
                run.on_event(events.LossesSampled(1.0, [mean]))
            run.update(), run.clear()
        run.on_event(events.RunEnd())
        return codes(run.timeline)

    assert found(100, 124) == []
    assert found(100, 126) == ["uneven-accumulation"]
