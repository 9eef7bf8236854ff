"""Which calls a further run of the unsplit model can do without."""

from collections.abc import Collection
from itertools import islice

from torch import nn

from shardparity.config.call_kinds import first_of_its_cache
from shardparity.inputs.calls import Call
from shardparity.subjects.call_log import CheckHooks
from shardparity.tensors.contents import digest, fingerprint


class LastingChanges(CheckHooks):
    """Notes the calls that leave the model changed, as by batch statistics or a load, and so bear on later ones."""

    def __init__(self) -> None:
        self._model = nn.Module()
        self._before: list[str] = []
        self._calls: dict[str, bool] = {}
        self._latest = ""

    def after_split(self, twin: nn.Module) -> None:
        self._model = twin

    def before_call(self, call: Call | None) -> None:
        if call:
            self._latest, self._before = call.words, self._state()
        else:
            self._calls[self._latest] = self._state() != self._before

    def needless(self, wanted: Collection[str]) -> set[str]:
        """The calls without which the wanted ones come out the same."""
        firsts, needless, is_needed_later = set(map(first_of_its_cache, wanted)), set(), False
        for words, changes in reversed(self._calls.items()):
            if first_of_its_cache(words) in firsts or (changes and is_needed_later):
                is_needed_later = True
            else:
                needless.add(words)
        return needless

    def _state(self) -> list[str]:
        """A load changes all weights, so the first stands for them."""
        weights = islice(self._model.parameters(), 1)
        return [*map(fingerprint, weights), *(digest(each.cpu()) for each in self._model.buffers())]
