"""Micro-batches on their way into a split model, and their losses on the way out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from shardparity.catalog.classes import shifts_labels
from shardparity.config.training import Training
from shardparity.parallelizers.training.merged import pretrained_within
from shardparity.parallelizers.training.microbatches import Microbatch, label_count, pad_to_one_length
from shardparity.parallelizers.training.results import Losses
from shardparity.system.errors import UsageError


class Feed:
    def __init__(self, model: nn.Module, training: Training, mesh: DeviceMesh | None, device: torch.device) -> None:
        self._model, self._training, self._mesh, self._device = model, training, mesh, device

    def prepare(self, microbatches: Sequence[Microbatch]) -> tuple[list[dict[str, Any]], list[float]]:
        """The micro-batches as the model takes them, and each one's share of the labels of all replicas."""
        if isinstance(microbatches, Mapping) or not microbatches:
            raise UsageError("a trainer takes a list of one or more micro-batches; give each as a dict of arguments")
        pretrained, prepared = pretrained_within(self._model), self._from_their_stages(microbatches)
        prepared = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), prepared)
        shifts = pretrained is not None and shifts_labels(type(pretrained))
        counts = [label_count(each, shifts) for each in prepared]
        if self._training.pad:
            prepared = pad_to_one_length(prepared, getattr(pretrained, "config", None), self._training.pad, shifts)
        if hasattr(getattr(pretrained, "config", None), "use_cache") and self._training.recompute:
            # A layer that runs twice would fill its cache twice.
            prepared = [{"use_cache": False} | each for each in prepared]
        total = self._over_replicas(sum(counts))
        return prepared, [count / max(total, 1) for count in counts]

    def _from_their_stages(self, microbatches: Sequence[Microbatch]) -> list[dict[str, Any]]:
        """Under `stage_inputs`, a rank's other keys are never read, and need not be there."""
        inputs, group = self._training.stage_inputs, self.group("pp")
        if inputs is None:
            return [dict(each) for each in microbatches]
        keys = inputs[group.rank() if group else 0]
        stages = [[{key: each[key] for key in keys if key in each} for each in microbatches]] * len(inputs)
        if group:
            dist.all_gather_object(stages, tree_map_only(torch.Tensor, torch.Tensor.cpu, stages[0]), group)
        return [{key: part[key] for part in reversed(parts) for key in part} for parts in zip(*stages, strict=True)]

    def losses(self, own: torch.Tensor, shares: list[float]) -> Losses:
        """`own` need only be right on the last stage."""
        if group := self.group("pp"):
            own = own.to(self._device)
            dist.broadcast(own, group=group, group_src=group.size() - 1)
        losses = own.tolist()
        return Losses(
            self._over_replicas(sum(x * share for x, share in zip(losses, shares, strict=True) if share)), losses
        )

    def _over_replicas(self, number: float) -> float:
        total = torch.tensor(number, dtype=torch.float64, device=self._device)
        for group in filter(None, map(self.group, ("dp", "fsdp"))):
            dist.all_reduce(total, group=group)
        return float(total)

    def group(self, axis: str) -> dist.ProcessGroup | None:
        mesh = self._mesh
        return mesh.get_group(axis) if mesh is not None and axis in (mesh.mesh_dim_names or ()) else None
