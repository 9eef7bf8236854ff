"""The unsplit model of a case, its inputs, and its baselines."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shardparity.catalog.blame import is_the_models
from shardparity.catalog.copying import copy_of, move
from shardparity.catalog.steadying import for_training
from shardparity.checks import checkpoint, load_check
from shardparity.checks.reloading import changed_by_loading
from shardparity.checks.subject import Subject
from shardparity.compare.baseline import Baseline, runs_of, take_baseline
from shardparity.compare.device import judge_device
from shardparity.compare.evidence import Holding, holding_of
from shardparity.compare.noise import NUDGED_RUNS, nudge
from shardparity.compare.observation import Observation, digest
from shardparity.compare.portable import Portable
from shardparity.compare.precision import cast
from shardparity.compare.replicas import Gradients, gradients_of, something_to_differentiate
from shardparity.core.abilities import splits_as_it_loads
from shardparity.core.calls import keyed, unkeyed
from shardparity.core.case import TRAINING_CHECKS, Case
from shardparity.core.errors import (
    DeviceError,
    PlanError,
    UnavailableError,
    UnjudgeableError,
    UnsupportedError,
    UsageError,
    one_line,
    some_of,
)
from shardparity.core.results import Extent, Outcome, Verdict
from shardparity.diagnosis.examination import Record, examine
from shardparity.inputs.batch import Batch
from shardparity.inputs.calls import Call, Calls
from shardparity.inputs.make import make_batch
from shardparity.ranks.devices import find_devices, supporting
from shardparity.ranks.jobs.models import arithmetic_of, build_for, dtype_of
from shardparity.ranks.lookahead import DEPTH
from shardparity.ranks.threads import idle_cores

# Not a multiple of any usual number of micro-batches, so that no two steps get the same ones.
_MADE_UP_BATCHES = 5
# The other checks use no kernel that these do not.
_ALSO_ON_THE_CPU = ("forward", "gradients")
_TRIED_ON_THE_CPU = (*_ALSO_ON_THE_CPU, "generate")
_MEASURED = (*_TRIED_ON_THE_CPU, "training")


class _DrawsError(Exception):
    """The plain run drew other numbers than the float64 run, so it must be made again."""


@dataclass
class Control:
    """One check of the unsplit model."""

    calls: Calls
    watches_draws: bool
    """Already in the plain run. Otherwise the float64 run shows whether the model draws random numbers."""
    is_abridged: bool = False
    """Its varied calls had fewer nudged runs. That can only make the noise smaller, so a clear pass stands."""
    nudges: int = NUDGED_RUNS
    is_last_turn: bool = True
    baselines: list[Baseline] = field(default_factory=list)
    """One for each replica. They are all the same where the replicas train together."""
    stream: list[Batch] = field(default_factory=list)
    scripts: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    draws: dict[int, bool] = field(default_factory=dict)
    """By replica, whether the plain run drew random numbers."""
    optional: set[str] = field(default_factory=set)
    impossible: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    against_cpu: Verdict | None = None
    """On an accelerator, how its unsplit run stands against the CPU's."""
    doubt: str | None = None
    portable: Portable | None = None

    def calls_of_run(self, nudge_seed: int | None) -> list[Call]:
        if self.portable:
            return [call for call in self.calls.made if "autocast" not in call.kinds]
        if nudge_seed is None or not self.is_abridged:
            return self.calls.made
        return [call for call in self.calls.made if nudge_seed == 0 and "long" not in call.kinds]


class Reference:
    def __init__(self, case: Case) -> None:
        self._spec, self._settings, self._replicas = case.spec, case.settings.for_checks(), case.plan.replicas
        self._methods = case.methods
        self._dtype, self.device = dtype_of(case.settings), find_devices(case.settings.device).claim(0)
        self._controls: dict[tuple[Any, ...], Control] = {}
        self._trained: dict[tuple[Any, ...], tuple[Observation, list[str]]] = {}
        """The runs that measure `training`'s noise, with their notes. `checkpoint` would take the same steps."""
        self._known: dict[str, Any] = {}
        built = build_for(case)
        self.model, self._own_inputs = built.model, built.own_inputs
        self.batch = self._make_batch(self._settings.seed, self._settings.samples)
        self.notes = built.notes + self.batch.notes
        self.settled = changed_by_loading(self.model) if splits_as_it_loads(case.methods) else {}
        if self.settled:
            self.model.load_state_dict(self.settled, strict=False)
            self.notes.append(f"a plain load changes these, so both models start so: {some_of(list(self.settled))}")

    def control(self, case: Case) -> Control:
        key = case.control_key
        if key not in self._controls:
            is_cpu = self.device.type == "cpu" and not self._settings.simulate
            # A real model's baselines are large, and a check's cases come together.
            self._controls = dict(list(self._controls.items())[-DEPTH:] if case.spec.is_tiny else ())
            # Only in float32 is the limit so far above the noise that most verdicts are clear.
            abridges = self._dtype == torch.float32
            self._controls[key] = self._take_control(case, abridges=abridges) if is_cpu else self._beside_the_cpu(case)
        return self._controls[key]

    def full_control(self, case: Case, nudges: int) -> Control:
        """It is not kept, or the next case's figures would depend on this one."""
        return self._take_control(case, impossible=self.control(case).impossible, nudges=nudges)

    def _take_control(
        self,
        case: Case,
        device: torch.device | None = None,
        impossible: dict[str, str] | None = None,
        abridges: bool = False,
        nudges: int = NUDGED_RUNS,
        portable: Portable | None = None,
    ) -> Control:
        """Starts again without any optional call that turns out to be no standard for the twin."""
        stream = self._stream(case.microbatches) if case.check in TRAINING_CHECKS else []
        batch = stream[0] if stream else self.batch
        calls = Calls(case.check, self.model, self._spec, batch, self._replicas, self._settings, case.turn)
        watches = not self._has_a_float64_run(case)
        while True:
            control = Control(
                calls,
                watches,
                abridges and bool(calls.made),
                nudges,
                case.is_last_turn,
                stream=stream,
                impossible=dict(impossible or {}),
                portable=portable,
            )
            try:
                if self._take_baselines(case, control, device):
                    return control
            except _DrawsError:
                watches = True
            except UnjudgeableError as error:
                if (call := unkeyed(error.key)[1]) not in control.optional - control.impossible.keys():
                    raise
                control.impossible[call] = str(error)
            impossible = control.impossible

    def _has_a_float64_run(self, case: Case) -> bool:
        is_calibrated = self._settings.atol is None and self._settings.rtol is None and case.exact == "float64"
        return is_calibrated and (case.check in _MEASURED or (case.check == "checkpoint" and not self._trained))

    def _take_baselines(self, case: Case, control: Control, device: torch.device | None) -> bool:
        """False if a later replica cannot make a call that the first one made."""
        settings, exact = self._settings, getattr(torch, case.exact)
        for replica in range(1 if case.check in TRAINING_CHECKS or device else self._replicas):
            subject_for = partial(self._subject, case.check, case.microbatches, control, replica, device=device)
            observe = partial(self._observe, case, device, control, subject_for)
            own = take_baseline(observe, self._dtype, settings.atol, settings.rtol, exact, control.nudges)
            control.baselines.append(own.completed_by(control.baselines[0]) if replica else own)
            control.scripts[replica] = control.scripts[0] | control.scripts[replica]
        for replica in range(len(control.baselines), self._replicas):
            control.baselines.append(control.baselines[0])
            control.scripts[replica], control.draws[replica] = control.scripts[0], control.draws[0]
        return control.impossible.keys().isdisjoint(control.baselines[0].observation.calls)

    def _beside_the_cpu(self, case: Case) -> Control:
        """What the unsplit model can do on the CPU and not on the device is the device's failure, and no skip.

        The CPU goes first, since a call that the model cannot make may cost an accelerator its process.
        """
        settings, on_cpu = self._settings, partial(self._take_control, case, torch.device("cpu"))
        name = settings.simulate or str(self.device)
        try:
            cpu = on_cpu() if case.check in _TRIED_ON_THE_CPU else None
        except UnavailableError as error:
            if self.device.type == "cpu" or name not in str(error):
                raise
            raise UnavailableError(
                f"{error}. It is run on the CPU too, so keep its tensors in buffers, or make them on an input's device"
            ) from error
        try:
            control = self._take_control(case, impossible=cpu.impossible if cpu else None)
        except (UsageError, UnsupportedError):
            raise
        except Exception as error:
            cpu = cpu or on_cpu()
            raise DeviceError(
                f"without any split, {name} fails where the CPU does not: {one_line(error, 200)}"
            ) from error
        for call in control.impossible.keys() - (cpu or on_cpu()).impossible.keys() if control.impossible else ():
            raise DeviceError(
                f"without any split, {name} cannot make a call that the CPU can ({call}): {control.impossible[call]}"
            )
        if cpu and case.check in _ALSO_ON_THE_CPU and settings.atol is None and settings.rtol is None:
            control.against_cpu = judge_device(cpu.baselines[0], control.baselines[0].observation, name)
            if control.against_cpu.outcome is Outcome.MISMATCH and self.device.type != "cpu":
                self._compare_portably(case, control, name)
        return control

    def _compare_portably(self, case: Case, control: Control, name: str) -> None:
        """The model's own code may be why the device differs from the CPU."""
        run = Portable(self.device)
        again = partial(self._take_control, case, impossible=control.impossible, portable=run)
        seen = again(nudges=0).baselines[0].observation
        if run.changes:
            control.against_cpu = judge_device(again(torch.device("cpu")).baselines[0], seen, name)
            control.notes.append(f"against the CPU, the model ran with {' and '.join(sorted(run.changes))}")
        if run.draws_on_device and control.against_cpu and control.against_cpu.outcome is Outcome.MISMATCH:
            control.against_cpu = None
            control.doubt = (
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
            total = something_to_differentiate(model(**self.batch.to(self.device, self._dtype).labelled))
            if total is not None:
                total.backward()
                return gradients_of(model)
        except Exception as error:
            if not is_the_models(error):
                raise
        return {}

    def examine(self, case: Case, parts: Extent) -> list[list[Record]]:
        """The runs of each baseline again, traced."""
        control, trains = self.control(case), case.check in TRAINING_CHECKS
        runs = runs_of(self._dtype, getattr(torch, case.exact))
        subject = partial(self._subject, case.check, case.microbatches, control)
        return [
            [examine(case.check, subject(replica, *run), parts) for run in runs]
            for replica in range(1 if trains else self._replicas)
        ]

    def _observe(
        self, case: Case, device: torch.device | None, control: Control, subject_for: Callable[..., Subject], *run: Any
    ) -> Observation:
        key, known = (case.microbatches, device, *run), len(control.notes)
        if case.check == "checkpoint" and key in self._trained:
            observation, notes = self._trained.pop(key)
            control.notes += notes
            return observation
        subject, is_plain = subject_for(*run), run == (self._dtype, None)
        # Outside training, every replica makes the same further calls, so the first one's runs stand for all.
        subject.calls = [] if subject.replica else control.calls_of_run(run[1])
        subject.is_plain_run = is_plain
        # Where it makes choices that the twin must follow, the plain run rounds as a rank does, on one thread.
        is_free = not is_plain or (case.check == "forward" and self._dtype == torch.float32)
        with idle_cores() if self._spec.is_checkpoint and is_free else contextlib.nullcontext():
            seen: Observation = load_check(case.check).observe(subject)
        control.optional |= subject.optional
        if subject.has_drawn and not control.watches_draws:
            raise _DrawsError
        # A nudged run may do without a call, as one that looks for a placeholder's very embedding.
        for call in subject.impossible.keys() - control.impossible.keys() if not is_plain and run[1] is None else ():
            raise UnjudgeableError(f"in {case.exact}: {subject.impossible[call]}", keyed("", call))
        if is_plain:
            control.impossible, control.draws[subject.replica] = subject.impossible, subject.has_drawn
        elif case.check == "training":
            self._trained[key] = checkpoint.measured_by_training(seen), control.notes[known:]
        return seen

    def _subject(
        self,
        check: str,
        microbatches: int,
        control: Control,
        replica: int,
        dtype: torch.dtype,
        nudge_seed: int | None,
        device: torch.device | None = None,
    ) -> Subject:
        place = device or (supporting(dtype, self.device) if dtype == torch.float64 else self.device)
        model = move(cast(copy_of(self.model), dtype), place)
        if nudge_seed is not None:
            nudge(model, self._settings.seed + nudge_seed)
        return Subject(
            model=model,
            batch=self.batch if check in TRAINING_CHECKS else self.batch.dealt(replica, self._replicas),
            task=self._spec.task,
            is_tiny=self._spec.is_tiny,
            calls=control.calls.made,
            is_last_turn=control.is_last_turn,
            halves=control.calls.halves,
            settings=self._settings,
            dtype=dtype,
            device=place,
            replica=replica,
            replicas=self._replicas,
            stream=control.stream,
            microbatches_a_pass=microbatches,
            impossible=dict(control.impossible),
            script=control.scripts[replica],
            known=self._known,
            may_draw=control.draws.get(replica, control.watches_draws),
            notes=control.notes,
            methods=self._methods,
            arithmetic=partial(self._arithmetic, control.portable, is_simulated=device is None),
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
        if self._own_inputs is None:
            batch = make_batch(self.model, self._spec, seed, samples, self._replicas, rows, number)
        else:
            batch = Batch(self._own_inputs).rolled(number)
        _require_different_rows(batch, self._replicas)
        return batch.to(torch.device("cpu"), self._dtype)


def _require_different_rows(batch: Batch, replicas: int) -> None:
    """Replicas that were dealt equal rows would agree without exchanging anything."""

    def contents(replica: int) -> tuple[str, ...]:
        leaves = tree_leaves(batch.dealt(replica, replicas).labelled)
        return tuple(digest(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))

    if replicas > 1 and (batch.rows < replicas or len(set(map(contents, range(replicas)))) < replicas):
        raise PlanError(f"its inputs have too few different rows for {replicas} replicas; give more, or use fewer")
