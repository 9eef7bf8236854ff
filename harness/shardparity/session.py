"""What the command line and the pytest plugin share: the same settings give the same cases and results."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from shardparity.core import variables
from shardparity.core.case import Case
from shardparity.core.coverage import Coverage
from shardparity.core.earlier import Opening, digest_of, durations_in, failed_cases, require_cases, resumed
from shardparity.core.errors import UnavailableError, UsageError
from shardparity.core.expectations import Expectations
from shardparity.core.handing import modules_out_of_reach
from shardparity.core.own_models import registered_models
from shardparity.core.results import Outcome, Result
from shardparity.core.run import Run
from shardparity.core.settings import Settings
from shardparity.core.sharding import take_shard
from shardparity.core.sources import OWN_PACKAGE
from shardparity.core.spec import ModelSpec, Source
from shardparity.matrix import Matrix, Selection, validate, with_recipes
from shardparity.ranks.cluster import Cluster
from shardparity.ranks.postmortem import JobFailedError
from shardparity.ranks.runner import Runner
from shardparity.sizing import sized_up

_READ_BY_LIBRARIES = ("*.safetensors", "*.bin", "*.model", "*.py", "tokenizer.json")


class Session:
    def __init__(self, settings: Settings, cluster: Cluster | None = None, *, trusted: bool = False) -> None:
        """A `trusted` parallelizer changes nothing but the model that it is given, so its ranks can stay warm."""
        validate(settings)
        handed = dataclasses.replace(settings.handed, models=registered_models() | settings.handed.models)
        self.settings = settings = settings.with_handed(handed)
        self.expectations = Expectations.load(settings.expectations)
        self._runner = Runner(settings, cluster, trusted)

    @cached_property
    def environment(self) -> dict[str, Any]:
        with _setting_up():
            return dict(self._runner.environment)

    def select(self, model: str | None = None, class_name: str | None = None) -> Selection:
        """The cases of one model, or without one those of the settings' models or profile."""
        # Asking for the environment refuses an absent device, before anything is downloaded.
        _ = self.environment
        with _setting_up():
            self._check_recipes()
            matrix = Matrix(self.settings, self._runner.ask, self._runner.abilities)
            selection = matrix.for_run() if model is None else matrix.for_model(model, class_name)
            if self.settings.shard and model is None:
                seconds = durations_in(self.settings.durations) if self.settings.durations else {}
                selection.cases, selection.share = take_shard(selection.cases, self.settings.shard, seconds)
            if self.settings.failed_in:
                selection.cases, line = failed_cases(selection.cases, self.settings.failed_in)
                selection.readings, selection.share = [*selection.readings, line], None
            self._runner.require_ranks(selection.cases)
            return sized_up(selection, self._runner.ask)

    def families(self, models: Sequence[str], core_only: bool) -> list[list[ModelSpec]]:
        """The classes of each of these models, or without any, of each model type."""
        ask, settings = self._runner.ask, self.settings
        with _setting_up():
            self._check_recipes()
            if models:
                return [
                    with_recipes(ask(".catalog.resolve:resolve", model, None, settings).specs, settings)
                    for model in models
                ]
            specs = with_recipes(
                ask(".catalog.classes:core_specs" if core_only else ".catalog.resolve:all_specs"), settings
            )
        return [list(family) for _, family in groupby(specs, lambda spec: spec.model_type)]

    def _check_recipes(self) -> None:
        if self.settings.recipes:
            self._runner.ask(".catalog.own_recipes:check_recipes", self.settings.recipes)

    def coverage(self, family: list[ModelSpec], with_tensor: bool) -> Coverage:
        try:
            found: Coverage = self._runner.ask(
                ".parallelizers.listing:coverage", family, self.settings.imports, with_tensor
            )
        except JobFailedError as error:
            return Coverage(tuple(family), str(error))
        return found

    def policies(self) -> list[tuple[str, dict[str, tuple[str, ...]]]]:
        with _setting_up():
            return list(self._runner.ask(".parallelizers.listing:policy_roles", self.settings.imports))

    def opening(self, earlier: Run, selection: Selection | None = None) -> Opening:
        """Says which results of an earlier run are kept. It is refused if it is another run."""
        if selection:
            require_cases(earlier, selection.cases)
        unlogged = _unlogged_sources(self.settings, selection.cases if selection else [])
        self._runner.sources.add(dict.fromkeys([*map(str, unlogged), *variables.OF_LIBRARIES]))
        # Their digests are of the time before the first case.
        _ = self.sources
        digest, share = digest_of(self.settings, self.expectations), selection.share if selection else None
        opening = Opening(environment=self.environment, digest=digest, shard=share)
        return resumed(earlier, opening, self._runner.sources)

    def rest_on(self, files: Iterable[str | Path]) -> None:
        """Names further files that the results depend on."""
        self._runner.sources.add({str(Path(file).absolute()): None for file in files})

    @property
    def sources(self) -> dict[str, str]:
        """The digests of the code and data that the results so far rest on."""
        return self._runner.sources.digests

    def look_ahead(self, cases: list[Case]) -> None:
        """Says which cases are to be run, and in what order, so that idle workers can begin on the next."""
        self._runner.look_ahead(cases)

    def run(self, case: Case) -> Result:
        result = self.expectations.judge(self._runner.run(case), self.environment)
        if not result.expected:
            result = self._runner.diagnose(case, result)
        is_failure = not (result.outcome is Outcome.PASS or result.outcome.is_skip)
        return self._runner.write_script(case, result) if self.settings.repro and is_failure else result

    def try_a_collective(self, size: int) -> list[Any]:
        return self._runner.try_a_collective(size)

    def back_ends(self) -> dict[str, bool]:
        return dict(self._runner.ask(".ranks.jobs.doctor:back_ends"))

    def free_device_bytes(self) -> float | None:
        free: float | None = self._runner.ask(".ranks.jobs.doctor:free_device_bytes", self.settings.device)
        return free

    def on_ranks(self, job: str, case: Case) -> list[Any]:
        return self._runner.on_ranks(job, case, None)

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unlogged_sources(settings: Settings, cases: list[Case]) -> Iterator[Path]:
    """Those that the workers do not load through Python: they get them by value, or a library reads them."""
    yield OWN_PACKAGE
    yield from (Path(module.__file__ or "").absolute() for module in modules_out_of_reach() if settings.handed.models)
    for folder in {Path(case.spec.location).absolute() for case in cases if case.spec.source is Source.FOLDER}:
        yield from (file for pattern in _READ_BY_LIBRARIES for file in folder.glob(pattern))


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    """Before there is a case to blame, a failure is the call's."""
    try:
        yield
    except (JobFailedError, UnavailableError) as error:
        raise UsageError(f"cannot start: {error}; check the model, the parallelizer and the installation") from None
