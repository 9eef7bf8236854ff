"""What passes from stage to stage."""

import pickle
from dataclasses import dataclass, replace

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
    differentiable: tuple[bool, ...] = ()
    """For each of `tensors`, whether the stage that sent it wants its gradient."""
    generators: tuple[tuple[bytes, ...], ...] = ()
    """For a model that draws in eval mode, the state of torch's generators after each call."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [item for entry in self.entries for item in entry.tensors if isinstance(item, torch.Tensor)]

    def as_leaves(self) -> list[torch.Tensor]:
        """Has autograd collect the gradients that the sender wants, and returns those tensors."""
        wanted = zip(self.tensors, self.differentiable, strict=True)
        return [tensor.requires_grad_() for tensor, differentiable in wanted if differentiable]

    def noting_gradients(self) -> "Tape":
        return replace(self, differentiable=tuple(tensor.requires_grad for tensor in self.tensors))


@dataclass(frozen=True)
class Failure:
    """Travels in place of a tape, so that every rank raises and none is left waiting."""

    stage: int
    error: Exception

    def noted(self) -> Exception:
        self.error.add_note(f"Raised on pipeline stage {self.stage}.")
        return self.error

    def __reduce__(self) -> tuple[type["Failure"], tuple[int, Exception]]:
        try:
            error = pickle.loads(pickle.dumps(self.error))
        except Exception:
            error = RuntimeError(f"{type(self.error).__name__}: {self.error}")
        return Failure, (self.stage, error)
