"""Models that are called and never trained, such as a teacher. Replicas must still have the same."""

from collections import Counter

from torch import nn

from ..records import Pieces
from . import splits
from .session import Session


class FrozenModels:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: dict[nn.Module, dict[int, Pieces]] = {}
        session.at_the_end.append(self._add_to_the_record)

    def note(self, module: nn.Module) -> None:
        session, module = self._session, splits.unwrapped(module)
        version = len(session.record.updates)
        # One that is first called after a step is there to be evaluated, perhaps on one rank alone.
        is_new = version not in self._seen[module] if module in self._seen else not version
        if is_new and not session.weights.is_named(module):
            with session.recording():
                weights = (each for each in module.named_parameters() if not nn.parameter.is_lazy(each[1]))
                pieces = {name: session.store.put(splits.local(each), False) for name, each in weights}
                self._seen.setdefault(module, {})[version] = pieces

    def _add_to_the_record(self) -> None:
        """Not those that turned out to be trained, and were only evaluated first."""
        weights, counts = self._session.weights, Counter[str]()
        for module, versions in self._seen.items():
            if not any(map(weights.known, module.parameters())):
                counts[kind := weights.class_name(module)] += 1
                prefix = f"frozen {kind}{counts[kind] if counts[kind] > 1 else ''}"
                for version, pieces in versions.items():
                    frozen = self._session.record.frozen.setdefault(version, {})
                    frozen |= {f"{prefix}.{name}": piece for name, piece in pieces.items()}
