"""Which cases a run is made of."""

import json
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, cycle, groupby
from typing import TYPE_CHECKING, Any

from shardparity.cases.case import Case
from shardparity.cases.checks import CHECKS
from shardparity.cases.sharding import Share
from shardparity.cases.spec import ModelSpec, Reading, Task
from shardparity.config.call_kinds import TURNS
from shardparity.config.own_models import Described
from shardparity.config.parallelizers import Abilities, is_trusted
from shardparity.config.plan import Plan
from shardparity.config.settings import Settings
from shardparity.config.training import Training
from shardparity.system.errors import UsageError, nearest, suggestion
from shardparity.system.files import read_fixture

if TYPE_CHECKING:
    from shardparity.workers.catalog import CatalogWorker

DEFAULT_PLAN = Plan(pp=2)
FULL_PLANS = (Plan(tp=2), Plan(fsdp=2))
FULL_PLANS_A_FAMILY = (Plan(pp=4), Plan(pp=1, embedding_slices=3, projection_slices=3))
QUICK_PLANS = (DEFAULT_PLAN, Plan(tp=2), Plan(fsdp=2))
# The quick profile's size. More checks and plans take turns within it, and do not add to it.
QUICK_CLASSES_A_FAMILY = 2
QUICK_CHECKS_A_CLASS = 1


@dataclass
class Selection:
    cases: list[Case] = field(default_factory=list)
    readings: list[str] = field(default_factory=list)
    """How each model argument was read."""
    share: Share | None = None


class Matrix:
    def __init__(
        self,
        settings: Settings,
        catalog: "CatalogWorker",
        abilities: Abilities,
        stated: Callable[[Plan], dict[str, int]],
    ) -> None:
        """`stated` gives what the parallelizer says that rows and lengths must be multiples of."""
        self._settings, self._catalog, self._abilities = settings, catalog, abilities
        self._stated = cache(stated)
        described = {name: pickle.dumps(Described(table)) for name, table in settings.own_models.items()}
        self._own_models = abilities.models | settings.objects.models | described
        supported = [name for name in CHECKS if name not in abilities.unsupported_checks]
        self._checks = list(dict.fromkeys(settings.checks)) or supported
        self._draws: dict[ModelSpec, bool] = {}

    def for_model(self, model: str, class_name: str | None) -> Selection:
        reading = self._read(model, class_name)
        if (self._settings.shrink or self._settings.layers) and not reading.specs[0].has_a_config:
            flag = "--shrink" if self._settings.shrink else "--layers"
            raise UsageError(f"{flag} goes with a hub id or a folder, and {model} is {reading.description}; drop it")
        cases = self._cases(reading.specs, DEFAULT_PLAN, is_named=True)
        return _selection(cases, [f"{model} is {reading.description}"])

    def for_run(self) -> Selection:
        settings = self._settings
        if settings.profile == "pretrained":
            return self._pretrained()
        readings = {model: self._read(model) for model in settings.models or self._abilities.classes}
        specs = [spec for reading in readings.values() for spec in reading.specs]
        if settings.profile == "quick" and not specs:
            cases = self._quick(self._catalog.core_specs())
        else:
            others = [] if specs else self._catalog.specs_outside_the_core()
            specs = specs or self._catalog.core_specs()
            cases = self._cases(specs, DEFAULT_PLAN, is_named=bool(readings)) + self._outside_the_core(others)
            if settings.profile == "full" and not (settings.plan.names_mesh or settings.plan.options):
                cases += [case for plan in FULL_PLANS for case in self._cases(specs, plan)]
                for plan in FULL_PLANS_A_FAMILY:
                    cases += self._cases(representatives(specs, 1, heads_first=not plan.degrees), plan)
        return _selection(cases, [f"{model} is {reading.description}" for model, reading in readings.items()])

    def _outside_the_core(self, specs: list[ModelSpec]) -> list[Case]:
        settings = self._settings
        names = [name for name in self._checks if settings.checks or CHECKS[name].outside_the_core]
        names_a_plan = settings.plan.names_mesh or settings.plan.options
        specs = [spec for spec in specs if any(self._applies(name, spec) for name in names)]
        cases = self._cases(specs, DEFAULT_PLAN, names)
        if specs and not names_a_plan:
            cases += [case for plan in FULL_PLANS for case in self._cases(specs, plan, names)]
            cases += self._cases(self._catalog.with_experts(specs), Plan(ep=2), names)
        return cases

    def _applies(self, check: str, spec: ModelSpec) -> bool:
        if (needed := CHECKS[check].needs_model) != "dropout":
            return needed == "any" or spec.task.decodes
        if spec not in self._draws:
            self._draws[spec] = self._catalog.draws_in_training(*with_recipes([spec], self._settings))
        return self._draws[spec]

    def _read(self, model: str, class_name: str | None = None) -> Reading:
        """The user's own names win."""
        factory = self._own_models.get(model)
        if factory and class_name:
            raise UsageError(f"--class goes with a hub id or a folder; {model} builds its own class, so drop it")
        try:
            if factory:
                return self._catalog.function_reading(model, factory)
            return self._catalog.resolve(model, class_name, self._settings)
        except UsageError as error:
            if str(error).startswith("unknown model") and (match := nearest(model, self._own_models)):
                raise UsageError(f"unknown model '{model}'; did you mean '{match}'?") from error
            raise

    def _quick(self, specs: list[ModelSpec]) -> list[Case]:
        """Each class takes the checks that its plan has had least often so far."""
        asked = bool(self._settings.checks)
        in_turn = [name for name in self._checks if asked or not CHECKS[name].quick_every]
        # A plan's own settings are for the default plan.
        plans = cycle([DEFAULT_PLAN] if self._settings.plan.options else QUICK_PLANS)
        cases: list[Case] = []
        taken: Counter[tuple[Plan, str]] = Counter()
        for at, (spec, plan) in enumerate(zip(representatives(specs, QUICK_CLASSES_A_FAMILY), plans, strict=False)):
            fitting = sorted((taken[plan, name], name) for name in in_turn if self._applies(name, spec))
            names = [name for _, name in fitting[: None if asked else QUICK_CHECKS_A_CLASS]]
            taken.update((plan, name) for name in names)
            added = (name for name in self._checks if name not in in_turn and at % CHECKS[name].quick_every == 0)
            names += [name for name in added if self._applies(name, spec)]
            cases += self._cases([spec], plan, names) if names else []
        # A user's parallelizer gets every call in every case, since its fault may lie in one class alone.
        return _taking_turns(cases) if is_trusted(self._settings.parallelizer) else cases

    def _pretrained(self) -> Selection:
        settings = self._settings
        rows = [
            *Settings.parse(read_fixture("pretrained.toml"), "pretrained.toml").pretrained,
            *settings.pretrained,
        ]
        names = [row.checkpoint for row in rows]
        for model in settings.models:
            if model not in names:
                raise UsageError(
                    f"no row of the pretrained profile has the checkpoint '{model}'; {suggestion(model, names)}"
                )
        cases = []
        for row in rows:
            if not settings.models or row.checkpoint in settings.models:
                reading = self._catalog.checkpoint_reading(row.checkpoint, row.class_name, settings)
                plan = row.plan if row.plan.names_mesh else DEFAULT_PLAN.overlaid(row.plan)
                cases += self._cases(reading.specs, plan, options=row.options, is_named=bool(settings.models))
        return _selection(cases, [])

    def _cases(
        self,
        specs: Sequence[ModelSpec],
        default: Plan,
        names: list[str] | None = None,
        options: dict[str, Any] | None = None,
        is_named: bool = False,
    ) -> list[Case]:
        """`is_named` says that the user chose these models, and no profile."""
        settings = self._settings
        plan = settings.plan if settings.plan.names_mesh else default.overlaid(settings.plan)
        _require_a_split(plan)
        options = (options or {}) | settings.options
        specs = with_recipes(specs, settings)
        pairs = [(spec, check) for spec in specs for check in names or self._checks]
        # A check that was asked for keeps its case, to be counted as a skip and to say why.
        if not (settings.checks and is_named):
            pairs = [(spec, check) for spec, check in pairs if self._applies(check, spec)] or pairs
        cases = [
            Case(spec, _fitted(chosen, check, settings.training), check, options, settings, self._abilities.methods)
            for spec, check in pairs
            for chosen in CHECKS[check].plans(plan)
        ]
        return list(map(self._as_stated, cases)) if self._abilities.states_multiples else cases

    def _as_stated(self, case: Case) -> Case:
        """A setting wins over what the parallelizer states."""
        own = self._settings.model_fields_set
        stated = {name: value for name, value in self._stated(case.plan).items() if name not in own}
        return replace(case, settings=case.settings.model_copy(update=stated))


def _taking_turns(cases: list[Case]) -> list[Case]:
    """Those of one plan and check make all its varied calls between them. Another seed deals them otherwise."""
    numbers: dict[tuple[Plan, str], Iterator[int]] = defaultdict(count)
    return [replace(case, turn=(next(numbers[case.plan, case.check]) + case.settings.seed) % TURNS) for case in cases]


def with_recipes(specs: Sequence[ModelSpec], settings: Settings) -> list[ModelSpec]:
    tables = {name: recipe.model_dump(mode="json", exclude_unset=True) for name, recipe in settings.recipes.items()}
    recipes = json.dumps(tables, sort_keys=True) if tables else ""
    return [replace(spec, recipes=recipes, has_lora=settings.lora) for spec in specs]


def validate(settings: Settings) -> None:
    """What can be refused before any process starts."""
    for name in settings.checks:
        if name not in CHECKS:
            raise UsageError(f"there is no check '{name}'; {suggestion(name, CHECKS)}")
    if settings.durations and not settings.shard:
        raise UsageError("--durations balances shards; add --shard I/N, or drop it")
    if settings.resume and settings.failed_in:
        raise UsageError("--resume keeps a run's failures, and --failed-in runs them again; give one of them")
    settings.training.require_shareable_state()
    if settings.shrink and settings.layers:
        raise UsageError("--shrink has no real weights, and --layers keeps some; give one of them")
    if settings.plan.names_mesh:
        _require_a_split(settings.plan)


def _fitted(plan: Plan, check: str, training: Training) -> Plan:
    """Refuses training settings that the plan cannot have. ZeRO's third stage is FSDP, over all the replicas."""
    if not CHECKS[check].trains:
        return plan
    if training.stage_inputs is not None and len(training.stage_inputs) != plan.pp:
        raise UsageError(f"training.stage_inputs needs one list for each of the {plan.pp} pp ranks; correct it")
    if training.zero and (plan.replicas if training.zero == 3 else plan.dp) == 1:
        raise UsageError(f"ZeRO stage {training.zero} shares state out among replicas; add --dp 2 to the plan")
    return plan.replace(dp=1, fsdp=plan.replicas) if training.zero == 3 else plan


def _require_a_split(plan: Plan) -> None:
    if not (plan.splits or plan.for_inference().splits):
        raise UsageError("the plan splits nothing, since every degree is 1; give one above 1, such as --pp 2")


def representatives(specs: Sequence[ModelSpec], count: int, heads_first: bool = False) -> list[ModelSpec]:
    """`count` classes of each family, each for the task that has been chosen least so far.

    With `heads_first`, the classes that project onto a vocabulary come first, since `Task` lists theirs first.
    """
    chosen: list[ModelSpec] = []
    served: Counter[Task] = Counter()
    for _, family in groupby(specs, lambda spec: (spec.model_type, spec.location)):
        picks = sorted(family, key=lambda spec: 0 if heads_first else served[spec.task])[:count]
        served.update(spec.task for spec in picks)
        chosen += picks
    return chosen


def _selection(cases: list[Case], readings: list[str]) -> Selection:
    """Without repeats. Cases of one size come together, so that their ranks stay warm, and among them those that
    give one unsplit model the same rows, so that they share its runs.
    """
    unique = {case.id: case for case in cases}.values()
    models = {spec: at for at, spec in enumerate(dict.fromkeys(case.spec for case in unique))}
    names = list(dict.fromkeys(case.check for case in unique))

    def place(case: Case) -> tuple[int, ...]:
        return case.plan.world_size, models[case.spec], case.plan.replicas, names.index(case.check)

    return Selection(sorted(unique, key=place), readings)
