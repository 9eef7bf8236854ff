"""Models that are called and never trained, such as a teacher. Replicas must still have the same."""

from collections import Counter

from torch import nn

from ..records import Pieces
from . import splits
from .session import Session


class FrozenModels:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: dict[nn.Module, Pieces] = {}
        session.at_the_end.append(self._add_to_the_start)

    def note(self, module: nn.Module) -> None:
        session, module = self._session, splits.unwrapped(module)
        if not (session.record.updates or module in self._seen or session.weights.is_named(module)):
            with session.recording():
                weights = (each for each in module.named_parameters() if not nn.parameter.is_lazy(each[1]))
                self._seen[module] = {name: session.store.put(splits.local(each), False) for name, each in weights}

    def _add_to_the_start(self) -> None:
        """Not those that turned out to be trained, and were only evaluated first."""
        weights, counts = self._session.weights, Counter[str]()
        for module, pieces in self._seen.items():
            if not any(map(weights.known, module.parameters())):
                counts[kind := weights.class_name(module)] += 1
                prefix = f"frozen {kind}{counts[kind] if counts[kind] > 1 else ''}"
                self._session.record.frozen |= {f"{prefix}.{name}": piece for name, piece in pieces.items()}
