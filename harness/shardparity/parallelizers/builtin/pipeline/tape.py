"""What passes from stage to stage."""

import pickle
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Absent:
    """A tensor that nothing needs any more. Only its shape travels, for the glue's sake."""

    shape: torch.Size
    dtype: torch.dtype

    def placeholder(self, device: torch.device) -> torch.Tensor:
        return torch.full(self.shape, torch.nan if self.dtype.is_floating_point else 0, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Entry:
    """One call to a unit: its output and its effects."""

    unit: str
    description: bytes
    tensors: list[torch.Tensor | Absent]


@dataclass(frozen=True)
class Tape:
    entries: list[Entry]
    seed: int | None = None
    """In training mode, the seed from which every stage draws the same dropout in the glue."""


@dataclass(frozen=True)
class Failure:
    """Travels in place of a tape, so that every rank raises and none is left waiting."""

    stage: int
    error: Exception

    def __reduce__(self) -> tuple[type["Failure"], tuple[int, Exception]]:
        try:
            error = pickle.loads(pickle.dumps(self.error))
        except Exception:
            error = RuntimeError(f"{type(self.error).__name__}: {self.error}")
        return Failure, (self.stage, error)
