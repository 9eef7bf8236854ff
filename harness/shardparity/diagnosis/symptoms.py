"""What the values that differ say by themselves: the weight that they point to, and the patterns that fit."""

import re
import statistics
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from torch import nn

from shardparity.compare.baseline import Baseline
from shardparity.compare.observation import Measured, Observation
from shardparity.compare.patterns import Patterns, first_step_is_right, on_one_rank, patterns_of
from shardparity.config.plan import Plan
from shardparity.results.result import Diagnosis, Finding
from shardparity.system.errors import one_line, some_of
from shardparity.tensors.mesh import groups_of

_WORD = re.compile(r"\w+(?:\.\w+)*")
# An error this many times the usual one is a cause, and not an effect.
_STANDS_OUT = 5


class Symptoms:
    def __init__(self, model: nn.Module, plan: Plan, baselines: list[Baseline], ranks: list[Observation]) -> None:
        self._plan, self._baselines, self._ranks = plan, baselines, ranks
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
        self._weights = {name: position for position, (name, _) in enumerate(tensors)}
        self._modules = {path for path, _ in model.named_modules(remove_duplicate=False) if path}

    def diagnose(self, failed: list[Finding]) -> Diagnosis:
        try:
            return self._diagnose(failed)
        except (RuntimeError, MemoryError) as error:
            # The verdict must not be lost with it.
            return Diagnosis(message=f"the values could not be searched for patterns: {one_line(error, 120)}")

    def _diagnose(self, failed: list[Finding]) -> Diagnosis:
        measured = [finding for finding in failed if self._own(finding) is not None and finding.ratio is not None]
        exact = (finding for finding in failed if finding.ratio is None and self._name_in(finding))
        telling = next(exact, None) or self._most_telling(measured)
        shown = telling or next(iter(measured), failed[0])
        patterns = self._on_one_rank(shown, failed) | self._of_the_value(shown) | self._after_the_first_step(measured)
        if telling is None:
            return Diagnosis(patterns=patterns)
        name = self._name_in(telling)
        place: dict[str, Any] = {"parameter" if name in self._weights else "module": name}
        suspects = self._suspects(str(name), telling, failed)
        return Diagnosis(**place, suspects=suspects, message=_pointing_to(suspects), patterns=patterns)

    def _suspects(self, name: str, telling: Finding, failed: list[Finding]) -> list[str]:
        """Where a few other weights are wrong in the same way, the one is no more to blame than they are."""
        kind = telling.value.removesuffix(name)
        alike = (each.value.removeprefix(kind) for each in failed if each.value.startswith(kind))
        others = [each for each in dict.fromkeys(alike) if each in self._weights and each != name]
        return [name] if len(others) * 2 > len(self._weights) else [name, *others]

    def _own(self, finding: Finding) -> Measured | None:
        value = self._ranks[finding.rank].values.get(finding.key)
        return value if isinstance(value, Measured) else None

    def _name_in(self, finding: Finding) -> str | None:
        """An output may be called like a module, so only a value that is about something can name one."""
        is_about = " of " in finding.value or ": " in finding.value
        for word in reversed(_WORD.findall(finding.value)) if is_about else ():
            for name in (word, word.rpartition(".")[0]):
                if name in self._weights or (name in self._modules and not finding.value.endswith("the model")):
                    return str(name)
        return next((word for word in _WORD.findall(finding.message) if word in self._weights and "." in word), None)

    def _most_telling(self, measured: list[Finding]) -> Finding | None:
        """Among the first kind of value that is wrong. Where most weights are affected alike, none is to blame."""
        kinds = [(own.kind, each) for each in measured if (own := self._own(each)) and own.kind and self._name_in(each)]
        if not kinds:
            return None
        first_kind = kinds[0][0]
        wrong = [finding for kind, finding in kinds if kind == first_kind]
        every = self._baselines[0].observation.values.values()
        count = sum(isinstance(value, Measured) and value.kind == first_kind for value in every)
        worst = max(wrong, key=lambda finding: finding.ratio or 0)
        are_few = len({finding.value for finding in wrong}) * 2 <= count
        if are_few and "gradient" in first_kind:
            # An error spreads towards the input.
            return max(wrong, key=lambda finding: self._weights.get(self._name_in(finding) or "", -1))
        usual = statistics.median(finding.ratio or 0 for finding in wrong)
        return worst if are_few or (worst.ratio or 0) > _STANDS_OUT * usual else None

    def _on_one_rank(self, shown: Finding, failed: list[Finding]) -> Patterns:
        judged = (rank for rank, seen in enumerate(self._ranks) if not (seen.absent or seen.waives(shown.key)))
        return on_one_rank((finding.rank for finding in failed if finding.key == shown.key), judged)

    def _of_the_value(self, shown: Finding) -> Patterns:
        baseline, own = self._baselines[shown.rank], self._own(shown)
        wanted = baseline.observation.values.get(shown.key)
        if own is None or shown.ratio is None or not isinstance(wanted, Measured):
            return {}

        def from_ranks(ranks: Iterable[int]) -> list[Measured]:
            return [each for rank in ranks if isinstance(each := self._ranks[rank].values.get(shown.key), Measured)]

        groups = ([each.tensor for each in from_ranks(ranks)] for ranks in groups_of(self._plan, shown.rank))
        return patterns_of(baseline.standards[shown.key], wanted, own.tensor, groups)

    def _after_the_first_step(self, measured: list[Finding]) -> Patterns:
        def is_later(finding: Finding) -> bool:
            own, standard = self._own(finding), self._baselines[finding.rank].standards[finding.key]
            return own is not None and (own.is_later or (own.by_step and first_step_is_right(standard, own.tensor)))

        fits = measured and all(map(is_later, measured))
        return {"second-step": "right in the first pass through the model, and wrong after it"} if fits else {}


def _pointing_to(names: list[str]) -> str:
    if len(names) == 1:
        return f"the values that differ point to {names[0]}"
    levels = zip(*(each.split(".") for each in names), strict=False)
    common = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    within = f", all within {common}" if "." in common else ""
    return f"the values that differ point to {len(names)} weights{within}: {some_of(names)}"
