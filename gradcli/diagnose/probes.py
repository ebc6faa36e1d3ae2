"""What the results of `--probe` show, a line for each and a conclusion."""

from __future__ import annotations

import math

from gradcli.diagnose import thresholds
from gradcli.errors import count
from gradcli.facts.probes import OneBatchTrial, ProbeResults, RateTrial
from gradcli.report.model import Learning, Probe

QUESTIONS = {
    "one-batch": "Can it overfit one batch?",
    "input": "Does the loss depend on the input?",
    "rate": "Does another rate learn?",
    "eval-mode": "Does it do the same in eval mode?",
}


def better_rate(results: ProbeResults) -> RateTrial | None:
    """A rate that does much better than the run's own, and not just by fitting a constant."""
    if not results.rates:
        return None
    own, *others = results.rates
    if 0 <= own.loss < thresholds.FITS_ONE_BATCH * own.loss_with_other_inputs:
        return None  # little is left to learn
    limit = thresholds.BETTER_RATE * (math.inf if math.isnan(own.loss) else own.loss)
    better = [
        each
        for each in others
        if 0 <= each.loss < min(limit, thresholds.BETTER_RATE * each.loss_with_other_inputs)
    ]
    return min(better, key=lambda each: each.loss, default=None)


def add_probes(learning: Learning, results: ProbeResults) -> None:
    if reason := results.refusals.get(""):
        learning.conclusion = f"the probes could not run: {reason}"
        return
    answers: dict[str, tuple[bool | None, str]] = {"rate": _rate(results)}
    if fit := results.one_batch:
        answers |= {"one-batch": _one_batch(fit), "input": _input(fit), "eval-mode": _eval(fit)}
    for name, question in QUESTIONS.items():
        reason = results.refusals.get(name) or results.refusals.get("one-batch", "")
        learning.probes.append(Probe(name, question, *answers.get(name, (None, reason))))
    learning.conclusion = _conclusion(
        learning, results.with_adam, {each.name: each.answer for each in learning.probes}
    )
    learning.probe_cost = (
        f"{count(results.batches, 'batch')} and two copies of the weights, "
        f"{math.ceil(results.size / 2**20):,} MiB of memory"
    )


def _one_batch(fit: OneBatchTrial) -> tuple[bool | None, str]:
    text = (
        f"its loss went from {fit.first_loss:.3g} to {fit.loss:.3g} in {fit.updates} steps of Adam"
    )
    if fit.first_loss <= 0 or fit.loss < 0:
        return None, text
    if fit.loss < thresholds.FITS_ONE_BATCH * fit.first_loss:
        return True, text
    return (None if fit.loss < thresholds.FITS_IN_PART * fit.first_loss else False), text


def _input(fit: OneBatchTrial) -> tuple[bool | None, str]:
    other = fit.loss_with_other_inputs
    if other is None:
        return None, "no model is called with inputs that differ from sample to sample"
    text = f"with each input given to another sample, that loss is {other:.3g}"
    return not math.isclose(other, fit.loss, rel_tol=thresholds.SAME_LOSS), text


def _eval(fit: OneBatchTrial) -> tuple[bool | None, str]:
    allowed = thresholds.EVAL_GAP * abs(fit.first_loss)
    return (
        fit.loss_in_eval_mode - fit.loss <= allowed,
        f"in eval mode, the loss on that batch is {fit.loss_in_eval_mode:.3g}",
    )


def _rate(results: ProbeResults) -> tuple[bool | None, str]:
    if not results.rates:
        return None, results.refusals.get("rate", "")
    own, better = results.rates[0], better_rate(results)
    text = f"after {results.updates} steps at your rate of {own.rate:.3g}, "
    text += f"the held-out loss is {own.loss:.3g}"
    if results.batches == 1:
        text = text.replace("held-out ", "")
    if better:
        return True, f"at {better.rate:.3g}, the loss reaches {better.loss:.3g}; {text}"
    rates = [each.rate for each in results.rates]
    return False, f"{text}; no rate from {min(rates):.3g} to {max(rates):.3g} does much better"


def _conclusion(learning: Learning, adam: RateTrial | None, answers: dict[str, bool | None]) -> str:
    has_learned = learning.verdict == "learned"
    if answers["input"] is False and not has_learned:
        return "the output ignores the input: look for where the model drops or saturates it"
    if answers["rate"]:
        if has_learned:
            return "it learns, and may learn faster at another rate"
        return "it learns at another rate; if a finding above names a cause, fix that first"
    if answers["one-batch"] is False and not has_learned:
        return "it cannot fit even one batch: look at the model and the loss, and not at the data"
    if (
        adam
        and not has_learned
        and 0 <= adam.loss < thresholds.BETTER_RATE * adam.loss_with_other_inputs
    ):
        return (
            f"Adam at {adam.rate:.3g} reaches a held-out loss of {adam.loss:.3g}, so the data can "
            "be learned: look at the optimizer, the loop and any saturated units"
        )
    if answers["one-batch"] and learning.verdict == "not-learned":
        return "it fits one batch but not the data: check that inputs and labels still match"
    if answers["eval-mode"] is False:
        return "it does much worse in eval mode: look at its BatchNorm and Dropout layers"
    return "no probe shows a problem" if has_learned else "no probe shows a cause"
