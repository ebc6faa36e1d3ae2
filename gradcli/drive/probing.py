"""`--probe`, and `--expect` of a dimension in a loop: what to keep, and what to try afterwards."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor
from torch.optim import Adam

from gradcli.diagnose.timeline import Timeline
from gradcli.experiment.changes import zeros_filled
from gradcli.experiment.isolate import Snapshot
from gradcli.experiment.leaks import LeakSearch
from gradcli.experiment.probes import OptimizerRecipe, Trainee, in_signature_order
from gradcli.experiment.run import NotReplayable, Refused, run
from gradcli.experiment.sandbox import Sandbox
from gradcli.experiment.step import BUDGET_BYTES, CapturedStep, Capturer
from gradcli.facts import events
from gradcli.facts.probes import ProbeResults
from gradcli.facts.trace import Leak
from gradcli.loop.registry import Registry
from gradcli.report.allow import Expectation
from gradcli.runtime import private
from gradcli.runtime.contents import readable
from gradcli.trace.tape import Tape

T = TypeVar("T")

CAPTURES = (1, 4, 16, 64)  # after so many passes; the model may be gone by the end of the script
MOST_PASSES, FEWEST_PASSES = 200, 20  # in one trial
TRIAL_SECONDS = 15  # which a slow model's trials are shortened to
FACTORS = (1, 0.1, 10, 0.01, 100, 1000)  # on the run's own rate


class Probing:
    """Keeps the first weights and batches of a run, and experiments on them after its end."""

    def __init__(
        self,
        probe: bool,
        expect: Sequence[Expectation],
        registry: Registry,
        tape: Tape,
        capturer: Capturer,
        timeline: Timeline,
    ) -> None:
        self._probe, self._expected = probe, [each for each in expect if each.is_of_a_dimension]
        self._registry, self._tape, self._capturer = registry, tape, capturer
        self._timeline = timeline
        self.notes: list[str] = []
        self.gaps = [
            f"--expect {each} was not checked: no step was kept" for each in self._expected
        ]
        self.is_wanted = bool(probe or self._expected)
        self.restart()

    def restart(self) -> None:
        """Another model is trained from here on."""
        self._passes = 0
        self._captured: CapturedStep | None = None
        self._first_weights: dict[str, Tensor] = {}
        self._recipe: OptimizerRecipe | None = None
        self._refusal = "no backward pass was seen"

    @property
    def is_collecting(self) -> bool:
        return self.is_wanted and self._passes < CAPTURES[-1 if self._probe else 0]

    def after_pass(self, scale: Tensor | None) -> None:
        if not self.is_collecting:
            return
        self._passes += 1
        with private.unobserved():
            try:
                if self._passes == 1 and self._probe:
                    self._copy_weights()
                if self._passes in CAPTURES:
                    self._capture(scale)
            except NotReplayable as error:
                self._refusal, self._passes = str(error), CAPTURES[-1]

    def _copy_weights(self) -> None:
        params = self._registry.params.items()
        learnt = {each.name: t for t, each in params if t.requires_grad and readable(t)}
        size = sum(each.numel() * each.element_size() for each in learnt.values())
        if size > BUDGET_BYTES / 2:
            raise NotReplayable(f"two copies of the weights would take {size / 2**19:,.0f} MiB")
        self._first_weights = {name: t.detach().to("cpu", copy=True) for name, t in learnt.items()}

    def _capture(self, scale: Tensor | None) -> None:
        passes = self._tape.latest(self._passes)
        if self._captured and len(passes) <= self._captured.pass_count:
            return
        self._captured = None  # so that its share of the budget comes back
        captured = self._capturer.capture(passes, (), scale)
        if captured.shortfall:
            raise NotReplayable(captured.shortfall)
        self._captured, self._recipe = captured, self._optimizer()

    def _optimizer(self) -> OptimizerRecipe | None:
        for optimizer, _ in self._registry.optimizers.items():
            groups = [
                group | {"params": list(map(self._registry.name_of, group["params"]))}
                for group in optimizer.param_groups
                if isinstance(group.get("lr"), int | float)
            ]
            if any(name in self._first_weights for group in groups for name in group["params"]):
                # A warm-up starts below the rate that was asked for.
                settings = [
                    g | {"lr": g.get("max_lr", g.get("initial_lr", g["lr"]))} for g in groups
                ]
                return OptimizerRecipe(type(optimizer), settings)
        return None

    # After the end.

    def run(self, sandbox: Sandbox, progress: Callable[[str], None]) -> Iterator[events.Event]:
        self.gaps = []
        for expected in self._expected:
            progress(f"checking --expect {expected}")
            result = self._call(sandbox, partial(_find_leak, expected))
            if isinstance(result, Refused):
                self.gaps.append(f"--expect {expected} was not checked: {result.reason}")
            elif result:
                yield events.LeakFound(result)
            else:
                self.notes.append(f"--expect {expected} holds; it was checked on one step")
        if self._probe:
            yield events.Probed(self._probes(sandbox, progress))
        self.is_wanted = False

    def _call(self, sandbox: Sandbox, action: Callable[[Trainee], T]) -> T | Refused:
        captured = self._captured
        if captured is None:
            return Refused(self._refusal)
        experiment = partial(run, captured, lambda step: action(Trainee(step, self._first_weights)))
        return sandbox.call(experiment, 20 * TRIAL_SECONDS + captured.deadline)

    def _probes(self, sandbox: Sandbox, progress: Callable[[str], None]) -> ProbeResults:
        if self._timeline.takes_turns:
            return ProbeResults(refusals={"": "several optimizers take turns"})
        seconds = self._call(sandbox, _seconds_per_pass)
        if isinstance(seconds, Refused) or not self._captured:
            return ProbeResults(refusals={"": getattr(seconds, "reason", self._refusal)})
        passes = max(FEWEST_PASSES, min(MOST_PASSES, int(TRIAL_SECONDS / seconds)))
        weights = sum(each.numel() * each.element_size() for each in self._first_weights.values())
        results = ProbeResults(self._captured.pass_count, self._captured.size + weights, passes)
        progress(f"probe: fitting one batch, in at most {2 * passes} passes")
        fit = self._call(sandbox, lambda trainee: trainee.fit_one_batch(passes))
        if isinstance(fit, Refused):
            results.refusals["one-batch"] = fit.reason
        else:
            results.one_batch = fit
            progress(f"probe: training with Adam, for {passes} passes")
            adam = OptimizerRecipe(Adam, [{"params": list(self._first_weights), "lr": fit.rate}])
            trial = self._call(sandbox, lambda trainee: trainee.try_rate(adam, 1, passes))
            results.with_adam = None if isinstance(trial, Refused) else trial
        recipe = self._recipe
        if recipe is None or not recipe.rate:
            results.refusals["rate"] = "no optimizer with a learning rate was seen"
            return results
        for factor in FACTORS:
            progress(
                f"probe: training at a rate of {factor * recipe.rate:.3g}, for {passes} passes"
            )
            attempt = partial(Trainee.try_rate, recipe=recipe, factor=factor, most_passes=passes)
            trial = self._call(sandbox, attempt)
            if not isinstance(trial, Refused):
                results.rates.append(trial)
            elif factor == 1:
                results.refusals["rate"] = trial.reason
                break
        return results


def _seconds_per_pass(trainee: Trainee) -> float:
    """A backward pass takes about twice as long as the forward pass that is timed."""
    started = time.perf_counter()
    trainee.model_call(trainee.step.passes[0])
    return 3 * (time.perf_counter() - started)


def _find_leak(expected: Expectation, trainee: Trainee) -> Leak | None:
    call = trainee.model_call(trainee.step.passes[0])
    if call is None:
        raise NotReplayable("the step calls no module")
    model, (args, kwargs) = call
    arguments = args, in_signature_order(model, kwargs)
    search = LeakSearch(Snapshot(model), lambda given: model(*given[0], **given[1]), arguments)
    with zeros_filled(*([each] for each in model.parameters())):
        return search.find(expected)
