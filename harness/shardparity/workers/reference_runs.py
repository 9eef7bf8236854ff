"""The unsplit model of a case, its inputs, and the runs that measure its noise."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.cases.lookahead import DEPTH
from shardparity.cases.progress import expect_runs
from shardparity.catalog.blame import is_the_models
from shardparity.catalog.copying import copy_of, move
from shardparity.catalog.determinism import for_training
from shardparity.compare.baseline import Baseline, runs_of, take_baseline
from shardparity.compare.device import judge_device, judge_product
from shardparity.compare.noise import NUDGED_RUNS, NUDGES_FOR_A_CLOSE_CALL, nudge
from shardparity.compare.observation import Observation
from shardparity.compare.precision import cast
from shardparity.compare.wide_sums import WideSums
from shardparity.config.call_kinds import keyed, unkeyed
from shardparity.config.parallelizers import splits_as_it_loads
from shardparity.diagnosis.conclusion import Record
from shardparity.evidence.replicas import Gradients, gradients_of, something_to_differentiate
from shardparity.evidence.weights import Holding, holding_of
from shardparity.inputs.batch import Batch
from shardparity.inputs.calls import Call, Calls
from shardparity.inputs.usual import UsualBatches
from shardparity.results.result import Extent, Outcome, Verdict
from shardparity.subjects.call_log import CallLog
from shardparity.subjects.choices import Choices
from shardparity.subjects.portable import Portable
from shardparity.subjects.ranks import Ranks
from shardparity.subjects.reference import ReferenceSubject
from shardparity.subjects.reloading import changed_by_loading
from shardparity.system.allocator import release_memory
from shardparity.system.errors import (
    DeviceError,
    UnavailableError,
    UnjudgeableError,
    UnsupportedError,
    UsageError,
    one_line,
    some_of,
)
from shardparity.tensors.calling import call_with
from shardparity.tensors.mapping import map_for_now, own_weights
from shardparity.workers.checks import check_module, trace, varied_calls
from shardparity.workers.devices import find_devices, idle_cores, supporting
from shardparity.workers.lasting_changes import LastingChanges
from shardparity.workers.models import arithmetic_of, build_for, dtype_of

# Not a multiple of any usual number of micro-batches, so that no two steps get the same ones.
_MADE_UP_BATCHES = 5
RunKind = tuple[int, torch.device | None, torch.dtype, int | None]
"""The replica, any device other than the tested one, the dtype, and the seed of any nudge."""


class _DrawsError(Exception):
    """The plain run drew other numbers than the float64 run, so it must be made again."""


class _Lent(NamedTuple):
    seen: Observation
    notes: list[str]
    has_drawn: bool
    choices: Choices


@dataclass
class ReferenceRuns:
    """One check of the unsplit model."""

    calls: Calls
    stream: list[Batch]
    impossible: dict[str, str]
    watches_draws: bool
    """Already in the plain run. Otherwise the float64 run shows whether the model draws random numbers."""
    is_abridged: bool
    """Its varied calls had fewer nudged runs. That can only make the noise smaller, so a clear pass stands."""
    nudges: int
    portable: Portable | None
    exact: torch.dtype
    baselines: list[Baseline] = field(default_factory=list)
    """One for each replica. They are all the same where the replicas train together."""
    choices: dict[int, Choices] = field(default_factory=lambda: defaultdict(Choices))
    draws: dict[int, bool] = field(default_factory=dict)
    """By replica, whether the plain run drew random numbers."""
    optional: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    against_cpu: Verdict | None = None
    """On an accelerator, how its unsplit run stands against the CPU's."""
    inconclusive_reason: str | None = None
    made: dict[RunKind, tuple[frozenset[str], Observation]] | None = None
    """Where more runs may be added later, those so far, each with the calls that it did without."""
    changes: LastingChanges = field(default_factory=LastingChanges)
    needless: frozenset[str] = frozenset()

    def calls_of_run(self, nudge_seed: int | None) -> list[Call]:
        if self.portable:
            return [call for call in self.calls.made if "autocast" not in call.kinds]
        if nudge_seed is None or not self.is_abridged:
            return self.calls.made
        short = [call.words for call in self.calls.made if "long" not in call.kinds]
        needless = self.changes.needless(short) - set(short)
        return [call for call in self.calls.made if nudge_seed == 0 and call.words not in needless]


class Reference:
    def __init__(self, case: Case) -> None:
        self._spec, self._settings, self._replicas = case.spec, case.settings.for_checks(), case.plan.replicas
        self._dtype, self.device = dtype_of(case.settings), find_devices(case.settings.device).claim(0)
        self._runs: dict[tuple[Any, ...], ReferenceRuns] = {}
        self._lent: dict[tuple[Any, ...], _Lent] = {}
        """The runs of one check that measure another's noise too."""
        self._notes_on_the_loss: list[str] | None = None
        built = build_for(case)
        self.model, self._own_inputs = built.model, built.own_inputs
        self._batches = UsualBatches(self.model, self._spec, self._own_inputs, self._settings, self._replicas)
        self.batch = self._make_batch(self._settings.seed, self._settings.samples)
        self.notes = built.notes + self.batch.notes
        self.loaded_weights = changed_by_loading(self.model) if splits_as_it_loads(case.methods) else {}
        if self.loaded_weights:
            self.model.load_state_dict(self.loaded_weights, strict=False)
            self.notes.append(
                f"a plain load changes these, so both models start so: {some_of(list(self.loaded_weights))}"
            )

    def runs(self, case: Case) -> ReferenceRuns:
        key = case.reference_key
        if key not in self._runs:
            is_cpu = self.device.type == "cpu" and not self._settings.simulate
            # A real model's baselines are large, and a check's cases come together.
            self._runs = dict(list(self._runs.items())[-DEPTH:] if case.spec.is_tiny else ())
            # Only in float32 is the limit so far above the noise that most verdicts are clear.
            abridges = self._dtype == torch.float32
            if is_cpu and case.begins_without_float64:
                self._runs[key] = self._take_runs(replace(case, exact="float32"), nudges=0)
            else:
                self._runs[key] = self._take_runs(case, abridges=abridges) if is_cpu else self._beside_the_cpu(case)
        return self._runs[key]

    def same_calls_again(
        self, case: Case, runs: ReferenceRuns, nudges: int, device: torch.device | None = None
    ) -> ReferenceRuns | None:
        """None if a further nudge spoils a call, as by an overflow, since a wrong value in it must not go unjudged.

        It is not kept, or the next case's figures would depend on this one.
        """
        with contextlib.suppress(UnjudgeableError):
            more = self._take_runs(case, device, runs.impossible, nudges=nudges, portable=runs.portable)
            if more.impossible.keys() == runs.impossible.keys():
                return more
        return None

    def more_runs(self, case: Case, in_doubt: Callable[[ReferenceRuns], set[str]]) -> Iterator[ReferenceRuns]:
        """For a case that began with the plain run alone. Each adds runs of the calls that are still in doubt."""
        first = latest = self.runs(case)
        exact = getattr(torch, case.exact)
        # A check may go by whether these could be made.
        usual = {words for words, kinds in first.baselines[0].observation.calls.items() if not kinds}
        # Without float64, the next nudged run has wide sums.
        later = [NUDGED_RUNS] if exact == torch.float64 else [NUDGED_RUNS + 1, NUDGES_FOR_A_CLOSE_CALL]
        for wide, nudges in ((first.exact, 1), (first.exact, NUDGED_RUNS), *((exact, each) for each in later)):
            needless = frozenset(first.changes.needless(in_doubt(latest) | usual) & first.optional)
            runs = replace(first, baselines=[], exact=wide, nudges=nudges, needless=needless)
            try:
                self._take_baselines(case, runs, None)
            except (UnjudgeableError, _DrawsError):
                yield self._take_runs(case, impossible=first.impossible, nudges=later[-1])
                return
            runs.baselines = list(map(Baseline.completed_by, runs.baselines, latest.baselines))
            yield (latest := runs)

    def _take_runs(
        self,
        case: Case,
        device: torch.device | None = None,
        impossible: dict[str, str] | None = None,
        abridges: bool = False,
        nudges: int = NUDGED_RUNS,
        portable: Portable | None = None,
    ) -> ReferenceRuns:
        """Starts again without any optional call that turns out to be no standard for the twin."""
        stream = self._stream(case.microbatches) if case.traits.trains else []
        batch = stream[0] if stream else self.batch
        calls = Calls(case, varied_calls(case.check), self.model, batch, self._own_inputs)
        watches = not self._has_a_float64_run(case)
        while True:
            is_abridged, exact = abridges and bool(calls.made), getattr(torch, case.exact)
            runs = ReferenceRuns(calls, stream, dict(impossible or {}), watches, is_abridged, nudges, portable, exact)
            runs.made = None if nudges or portable else {}
            try:
                if self._take_baselines(case, runs, device):
                    return runs
            except _DrawsError:
                watches = True
            except UnjudgeableError as error:
                if (call := unkeyed(error.key)[1]) not in runs.optional - runs.impossible.keys():
                    raise
                runs.impossible[call] = str(error)
            impossible = runs.impossible

    def _has_a_float64_run(self, case: Case) -> bool:
        is_calibrated = self._settings.atol is None and self._settings.rtol is None and case.exact == "float64"
        return is_calibrated and case.traits.draws_show_in_float64 and not (case.traits.noise_from and self._lent)

    def _take_baselines(self, case: Case, runs: ReferenceRuns, device: torch.device | None) -> bool:
        """False if a later replica cannot make a call that the first one made."""
        settings = self._settings
        for replica in range(1 if case.traits.trains or device else self._replicas):
            observe = partial(self._observe, case, runs, replica, device)
            own = take_baseline(observe, self._dtype, settings.atol, settings.rtol, runs.exact, runs.nudges)
            runs.baselines.append(own.completed_by(runs.baselines[0]) if replica else own)
            runs.choices[replica] = Choices(runs.choices[0].made | runs.choices[replica].made)
        for replica in range(len(runs.baselines), self._replicas):
            runs.baselines.append(runs.baselines[0])
            runs.choices[replica], runs.draws[replica] = runs.choices[0], runs.draws[0]
        return runs.impossible.keys().isdisjoint(runs.baselines[0].observation.calls)

    def _beside_the_cpu(self, case: Case) -> ReferenceRuns:
        """What the unsplit model can do on the CPU and not on the device is the device's failure, and no skip.

        The CPU goes first, since a call that the model cannot make may cost an accelerator its process.
        """
        settings, on_cpu = self._settings, partial(self._take_runs, case, torch.device("cpu"))
        name = settings.simulate or str(self.device)
        try:
            cpu = on_cpu() if case.traits.on_the_cpu != "not run" else None
        except UnavailableError as error:
            if self.device.type == "cpu" or name not in str(error):
                raise
            raise UnavailableError(
                f"{error}. It is run on the CPU too, so keep its tensors in buffers, or make them on an input's device"
            ) from error
        try:
            runs = self._take_runs(case, impossible=cpu.impossible if cpu else None)
        except (UsageError, UnsupportedError):
            raise
        except Exception as error:
            cpu = cpu or on_cpu()
            raise DeviceError(
                f"without any split, {name} fails where the CPU does not: {one_line(error, 200)}"
            ) from error
        for call in runs.impossible.keys() - (cpu or on_cpu()).impossible.keys() if runs.impossible else ():
            raise DeviceError(
                f"without any split, {name} cannot make a call that the CPU can ({call}): {runs.impossible[call]}"
            )
        if cpu and case.traits.on_the_cpu == "compared" and settings.atol is None and settings.rtol is None:
            runs.against_cpu = self._judge_device(case, cpu, runs.baselines[0].observation, name)
            if runs.against_cpu.outcome is Outcome.MISMATCH and self.device.type != "cpu":
                self._compare_portably(case, runs, name)
            is_blamed = runs.against_cpu and runs.against_cpu.outcome is Outcome.MISMATCH
            has_products = any(isinstance(module, torch.nn.Linear) for module in self.model.modules())
            if self._dtype.itemsize == 2 and has_products and not is_blamed:
                product = judge_product(self._dtype, self.device, name, arithmetic_of(settings))
                runs.against_cpu = product or runs.against_cpu
        return runs

    def _judge_device(self, case: Case, cpu: ReferenceRuns, seen: Observation, name: str) -> Verdict:
        # All of a call's gradients may owe their error to the same few logits, so their median proves nothing.
        judge = partial(judge_device, seen=seen, device=name, by_median=not case.traits.trains)
        verdict = judge(cpu.baselines[0])
        if verdict.may_be_chance:
            more = self.same_calls_again(case, cpu, NUDGES_FOR_A_CLOSE_CALL, torch.device("cpu"))
            return judge(more.baselines[0]) if more else verdict
        return verdict

    def _compare_portably(self, case: Case, runs: ReferenceRuns, name: str) -> None:
        """The model's own code may be why the device differs from the CPU."""
        run = Portable(self.device)
        again = partial(self._take_runs, case, impossible=runs.impossible, portable=run)
        seen = again(nudges=0).baselines[0].observation
        if run.changes:
            runs.against_cpu = self._judge_device(case, again(torch.device("cpu")), seen, name)
            runs.notes.append(f"against the CPU, the model ran with {' and '.join(sorted(run.changes))}")
        if run.draws_on_device and runs.against_cpu and runs.against_cpu.outcome is Outcome.MISMATCH:
            runs.against_cpu = None
            runs.inconclusive_reason = (
                f"{name} differs from the CPU, perhaps only since the model draws there in a kernel or from a "
                "generator of its own; draw from torch's default generator, or give --atol and --rtol"
            )

    @cached_property
    def holding(self) -> Holding:
        return holding_of(self.model)

    @cached_property
    def gradients(self) -> Gradients:
        model = move(for_training(copy_of(self.model)), self.device)
        try:
            total = something_to_differentiate(call_with(model, self.batch.to(self.device, self._dtype).labelled))
            if total is not None:
                total.backward()
                return gradients_of(model)
        except Exception as error:
            if not is_the_models(error):
                raise
        return {}

    def trace(self, case: Case, extent: Extent) -> list[list[Record]]:
        """The runs of each baseline again."""
        subject, kinds = partial(self.subject, case, self.runs(case)), runs_of(self._dtype, self.runs(case).exact)
        replicas = range(1 if case.traits.trains else self._replicas)
        return [[trace(subject(replica, None, *kind), extent) for kind in kinds] for replica in replicas]

    def _observe(self, case: Case, runs: ReferenceRuns, *kind: *RunKind) -> Observation:
        if runs.made is None:
            seen = self._run(case, runs, *kind)
        else:
            if kind not in runs.made or not runs.made[kind][0] <= runs.needless:
                runs.made[kind] = runs.needless, self._run(case, runs, *kind)
            seen = runs.made[kind][1].without(runs.needless)
        release_memory()
        return seen

    def _run(self, case: Case, runs: ReferenceRuns, *kind: *RunKind) -> Observation:
        replica, device, dtype, nudge_seed = kind
        key = (case.microbatches, device, dtype, nudge_seed)
        lent, is_plain = self._lent.pop((case.check, *key), None), (dtype, nudge_seed) == (self._dtype, None)
        if lent and not is_plain:
            runs.notes += lent.notes
            return lent.seen
        subject = self.subject(case, runs, *kind)
        if lent:
            subject.lent, subject.has_drawn = lent.seen, lent.has_drawn
            subject.calls.choices.made |= lent.choices.made
        # Outside training, every replica makes the same further calls, so the first one's runs stand for all.
        subject.calls.varied = [] if replica else runs.calls_of_run(nudge_seed)
        subject.measures_noise, subject.calls.needless = not is_plain, runs.needless
        if is_plain and (runs.is_abridged or runs.made is not None) and not replica:
            subject.calls.hooks = runs.changes
        subject.examines_the_loss = dtype == runs.exact and nudge_seed is None
        with idle_cores(case):
            seen = check_module(case.check).observe(subject)
        runs.changes.after_split(torch.nn.Module())
        impossible, self._notes_on_the_loss = subject.calls.impossible, subject.notes_on_the_loss
        runs.optional |= subject.calls.optional
        runs.notes += subject.notes
        if subject.has_drawn and not runs.watches_draws:
            raise _DrawsError
        # A nudged run may do without a call, as one that looks for a placeholder's very embedding.
        for call in impossible.keys() - runs.impossible.keys() if not is_plain and nudge_seed is None else ():
            raise UnjudgeableError(f"in {case.exact}: {impossible[call]}", keyed("", call))
        if is_plain:
            runs.impossible, runs.draws[replica] = impossible, subject.has_drawn
            expect_runs(case.weights_folder, len(set(runs_of(dtype, runs.exact, runs.nudges))) + 1)
        for other in (name for name, check in CHECKS.items() if check.noise_from == case.check):
            measured = check_module(other).measured_by(seen)
            self._lent[other, *key] = _Lent(measured, subject.notes, subject.has_drawn, subject.calls.choices)
        return seen

    def subject(self, case: Case, runs: ReferenceRuns, *kind: *RunKind) -> ReferenceSubject:
        replica, device, dtype, nudge_seed = kind
        place = device or (supporting(dtype, self.device) if dtype == torch.float64 else self.device)
        model = move(cast(copy_of(self.model), dtype), place)
        if nudge_seed is not None:
            own_weights(model)
            nudge(model, self._settings.seed + nudge_seed)
            if case.maps_weights and case.weights_folder and place.type == "cpu":
                map_for_now(model, case.weights_folder)
        has_wide_sums = nudge_seed == NUDGED_RUNS and dtype == runs.exact
        arithmetic = partial(self._arithmetic, runs.portable, is_simulated=device is None)
        return ReferenceSubject(
            case=case,
            model=model,
            dtype=dtype,
            device=place,
            batch=self.batch if case.traits.trains else self.batch.dealt(replica, self._replicas),
            stream=runs.stream,
            loss=self._own_inputs.loss if self._own_inputs else None,
            ranks=Ranks(replica, self._replicas),
            calls=CallLog(case, runs.calls.made, dict(runs.impossible), runs.choices[replica], runs.calls.halves),
            arithmetic=WideSums if has_wide_sums else arithmetic,
            may_draw=runs.draws.get(replica, runs.watches_draws),
            measures_noise=True,
            notes_on_the_loss=self._notes_on_the_loss,
        )

    @contextlib.contextmanager
    def _arithmetic(self, portable: Portable | None, is_simulated: bool) -> Iterator[None]:
        simulating = arithmetic_of(self._settings) if is_simulated else contextlib.nullcontext
        with simulating(), portable.running() if portable else contextlib.nullcontext():
            yield

    def _stream(self, microbatches: int) -> list[Batch]:
        training, settings = self._settings.training, self._settings
        samples, seed = training.dataset or settings.samples, training.seed or 0
        needed = training.steps * training.accumulation * microbatches
        count = needed if samples.given and self._spec.is_checkpoint else _MADE_UP_BATCHES
        return [self._make_batch(seed, samples, training.batch_size, number) for number in range(count)]

    def _make_batch(self, seed: int, samples: Any, rows: int | None = None, number: int = 0) -> Batch:
        return self._batches.make(seed, samples, rows, number).to(torch.device("cpu"), self._dtype)
