"""A batch whose pictures share one strip of patches, so that its rows run along the strip's last axis."""

from collections.abc import Callable
from dataclasses import replace

import torch

from shardparity.inputs.batch import Arguments, Batch


class StripBatch(Batch):
    @property
    def rows(self) -> int:
        return len(self.inputs["target_sizes"])

    def _by_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        batch = super()._by_rows(change)
        pieces = torch.stack(self.inputs["pixel_values"].chunk(self.rows, -1))
        return replace(batch, inputs=batch.inputs | {"pixel_values": torch.cat(change(pieces).unbind(), -1)})


def has_strip(inputs: Arguments) -> bool:
    return "target_sizes" in inputs and "pixel_values" in inputs and len(inputs["pixel_values"]) == 1
