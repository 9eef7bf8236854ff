"""What training does to a model's buffers, such as batch statistics and the counts that balance experts."""

import torch
from torch import nn

from shardparity.catalog.determinism import batch_norms
from shardparity.compare.observation import Measured, Observation
from shardparity.subjects.choices import Choice
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun
from shardparity.tensors.host import to_host
from shardparity.tensors.weights import plain_name

_CHANGED = Choice[set[str]]("the buffers that training changes")


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        """Made before the split. A buffer that is not saved is a cache, which each side may keep as it likes."""
        saved = model.state_dict().keys()
        self._before = {name: to_host(buffer) for name, buffer in model.named_buffers() if name in saved}
        self._statistics = {name for path, norm in batch_norms(model).items() for name, _ in norm.named_buffers(path)}

    def record(self, subject: Subject, run: TrainingRun, seen: Observation) -> None:
        """A stage answers for the buffers that it changed, since it may hold idle copies of the others' too."""
        held = ((plain_name(name), buffer) for name, buffer in run.twin.named_buffers())
        now = {name: to_host(buffer) for name, buffer in held if name in self._before}
        changed = {name for name, each in now.items() if not torch.equal(each, self._before[name].to(each.dtype))}
        # A rank's plain piece of a buffer cannot be placed, and shows in the evaluation loss instead.
        pieces = {name for name, each in now.items() if each.shape != self._before[name].shape}
        ranks = run.weights.from_every_rank((changed, pieces))
        anywhere, pieces = (set().union(*sets) for sets in zip(*ranks, strict=True))
        wanted = subject.calls.choices.settle(_CHANGED, changed)
        for name in sorted(wanted if subject.is_reference else wanted | anywhere):
            key, is_mine = f"trained buffer {name}", name in changed and not subject.ranks.replica
            if name in pieces:
                seen.elsewhere.add(key)
            elif subject.ranks.replicas > 1 and name not in self._statistics:
                # The unsplit model has the first replica's batch statistics, but no one replica's other buffers.
                seen.values[key] = "changed" if subject.is_reference or name in anywhere else "unchanged"
            elif name in anywhere and not is_mine:
                seen.elsewhere.add(key)
            elif name in now:
                is_float = now[name].is_floating_point()
                seen.values[key] = Measured(now[name], kind="trained buffer", is_later=True) if is_float else now[name]
