"""What the command line and the pytest plugin share: the same settings give the same cases and results."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from shardparity.cases.case import Case
from shardparity.cases.coverage import Coverage
from shardparity.cases.sharding import take_shard
from shardparity.cases.spec import ModelSpec, Source
from shardparity.config.own_models import registered_models
from shardparity.config.settings import Settings
from shardparity.processes.cluster import Cluster
from shardparity.processes.postmortem import JobFailedError
from shardparity.results import variables
from shardparity.results.expectations import Expectations
from shardparity.results.result import Outcome, Result
from shardparity.results.resume import Opening, digest_of, durations_in, failed_cases, require_cases, resumed
from shardparity.results.run_file import Run
from shardparity.results.sources import OWN_PACKAGE
from shardparity.run.matrix import Matrix, Selection, validate, with_recipes
from shardparity.run.memory_fit import with_memory_fit
from shardparity.run.runner import Runner
from shardparity.system.errors import UnavailableError, UsageError
from shardparity.system.pickling import modules_out_of_reach

_READ_BY_LIBRARIES = ("*.safetensors", "*.bin", "*.model", "*.py", "tokenizer.json")


class Session:
    def __init__(self, settings: Settings, cluster: Cluster | None = None, *, trusted: bool = False) -> None:
        """A `trusted` parallelizer changes nothing but the model that it is given, so its ranks can stay warm."""
        validate(settings)
        objects = dataclasses.replace(settings.objects, models=registered_models() | settings.objects.models)
        self.settings = settings = settings.with_objects(objects)
        self.expectations = Expectations.load(settings.expectations)
        self._runner = Runner(settings, cluster, trusted)
        self.catalog, self.look_ahead = self._runner.catalog, self._runner.look_ahead
        self.passes = self._runner.passes
        self.on_ranks, self.try_a_collective = self._runner.on_ranks, self._runner.try_a_collective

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
            matrix = Matrix(self.settings, self.catalog, self._runner.abilities, self._runner.multiples)
            selection = matrix.for_run() if model is None else matrix.for_model(model, class_name)
            if self.settings.shard and model is None:
                seconds = durations_in(self.settings.durations) if self.settings.durations else {}
                selection.cases, selection.share = take_shard(selection.cases, self.settings.shard, seconds)
            if self.settings.failed_in:
                selection.cases, line = failed_cases(selection.cases, self.settings.failed_in)
                selection.readings, selection.share = [*selection.readings, line], None
            self._runner.require_ranks(selection.cases)
            return with_memory_fit(selection, self.catalog)

    def families(self, models: Sequence[str], core_only: bool) -> list[list[ModelSpec]]:
        """The classes of each of these models, or without any, of each model type."""
        catalog, settings = self.catalog, self.settings
        with _setting_up():
            self._check_recipes()
            if models:
                return [with_recipes(catalog.resolve(model, None, settings).specs, settings) for model in models]
            specs = with_recipes(catalog.core_specs() if core_only else catalog.all_specs(), settings)
        return [list(family) for _, family in groupby(specs, lambda spec: spec.model_type)]

    def _check_recipes(self) -> None:
        if self.settings.recipes:
            self.catalog.check_recipes(self.settings.recipes)

    def coverage(self, family: list[ModelSpec], with_tensor: bool) -> Coverage:
        try:
            return self.catalog.coverage(family, self.settings.imports, with_tensor)
        except JobFailedError as error:
            return Coverage(tuple(family), str(error))

    def policies(self) -> list[tuple[str, dict[str, tuple[str, ...]]]]:
        with _setting_up():
            return self.catalog.policy_roles(self.settings.imports)

    def opening(self, earlier: Run, selection: Selection | None = None) -> Opening:
        """Says which results of an earlier run are kept. It is refused if it is another run."""
        if selection:
            require_cases(earlier, selection.cases)
        self.rest_on(_unlogged_sources(self.settings, selection.cases if selection else []))
        self._runner.sources.add(dict.fromkeys(variables.OF_LIBRARIES))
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

    def run(self, case: Case) -> Result:
        case = self._runner.with_weights_folder(case)
        result = self.expectations.judge(self._runner.run(case), self.environment)
        if not result.expected:
            result = self._runner.diagnose(case, result)
        is_failure = not (result.outcome is Outcome.PASS or result.outcome.is_skip)
        return self._runner.write_script(case, result) if self.settings.repro and is_failure else result

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unlogged_sources(settings: Settings, cases: list[Case]) -> Iterator[Path]:
    """Those that the workers do not load through Python: they get them by value, or a library reads them."""
    yield OWN_PACKAGE
    yield from (Path(module.__file__ or "").absolute() for module in modules_out_of_reach() if settings.objects.models)
    for folder in {Path(case.spec.location).absolute() for case in cases if case.spec.source is Source.FOLDER}:
        yield from (file for pattern in _READ_BY_LIBRARIES for file in folder.glob(pattern))


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    """Before there is a case to blame, a failure is the call's."""
    try:
        yield
    except (JobFailedError, UnavailableError) as error:
        raise UsageError(f"cannot start: {error}; check the model, the parallelizer and the installation") from None
