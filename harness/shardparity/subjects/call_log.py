"""Makes a check's calls one by one, so that a failure is known by its call and what came before it is still judged."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from shardparity.cases.case import Case
from shardparity.catalog.blame import is_the_models, require_working_device
from shardparity.compare.observation import Observation
from shardparity.config.call_kinds import is_skipped
from shardparity.inputs.calls import Call
from shardparity.subjects.choices import Choice, Choices
from shardparity.system.errors import one_line

Made = TypeVar("Made")
_HALVES = Choice[list[Call]]("the calls in place of one")


class CheckHooks:
    """Told what a check does. These do nothing about it."""

    def before_split(self, model: nn.Module) -> None: ...
    def after_split(self, twin: nn.Module) -> None: ...
    def before_running(self) -> None: ...
    def before_call(self, call: Call | None) -> None: ...
    def after_part(self, seen: Observation) -> None: ...


@dataclass
class CallLog:
    case: Case
    varied: list[Call]
    """Those that the check makes beside its usual ones."""
    impossible: dict[str, str]
    """The optional calls that the unsplit model cannot make, and why."""
    choices: Choices
    halves: Callable[[Call], list[Call]] = lambda call: []
    """The reference's way to take apart a call that it cannot make."""
    optional: set[str] = field(default_factory=set)
    """The optional calls that have been made."""
    needless: frozenset[str] = frozenset()
    """Optional calls whose noise is known well enough."""
    hooks: CheckHooks = field(default_factory=CheckHooks)

    def having(self, kind: str) -> list[Call]:
        return [call for call in self.varied if kind in call.kinds]

    def without(self, *kinds: str) -> list[Call]:
        return [call for call in self.varied if set(kinds).isdisjoint(call.kinds)]

    def skips(self, kind: str) -> bool:
        """Of cases that share the varied calls out, only the last splits again with a frozen layer."""
        return is_skipped(kind, self.case.settings.skip_calls) or (kind == "frozen" and not self.case.is_last_turn)

    def keep(self, seen: Observation) -> None:
        """Ends a part of the check. What it found is judged even if a later part raises or hangs."""
        seen.parts.append(len(seen.values))
        self.hooks.after_part(seen)

    def make(self, seen: Observation, call: Call, run: Callable[[Call], Made]) -> Made:
        self.hooks.before_call(call)
        made = run(call)
        seen.calls[call.words] = call.kinds
        self.keep(seen)
        self.hooks.before_call(None)
        return made

    def optionally(self, seen: Observation, call: Call, run: Callable[[Call], Made]) -> Made | None:
        """A call that not every model can make. The twin must make it if the unsplit model can."""
        if call.words in seen.calls or call.words in self.needless or any(map(self.skips, call.kinds)):
            return None
        if call.words not in self.impossible:
            count = len(seen.values)
            self.optional.add(call.words)
            try:
                return self.make(seen, call, run)
            except Exception as error:
                if not (self.choices.leads and is_the_models(error)):
                    raise
                require_working_device()
                self.impossible[call.words] = one_line(error, 120)
                seen.values = dict(itertools.islice(seen.values.items(), count))
        if (halves := self.choices.get(_HALVES, call.words)) is None:
            halves = self.choices.settle(_HALVES, self.halves(call), call.words)
        for half in halves:
            self.optionally(seen, half, run)
        return None
