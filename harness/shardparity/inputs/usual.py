"""The batches of a case's usual calls: made for a transformers model, or from the user's own inputs."""

from dataclasses import dataclass

from torch import nn

from shardparity.cases.spec import ModelSpec
from shardparity.catalog.adapters import base_of
from shardparity.catalog.own_inputs import USUAL_LENGTH, OwnInputs
from shardparity.config.samples import Samples
from shardparity.config.settings import Settings
from shardparity.inputs.batch import CHECKPOINT_ROWS, EXTRA_LENGTHS, ROWS, Batch
from shardparity.inputs.make import make_batch, require_different_rows
from shardparity.inputs.multiples import lengthened, round_up
from shardparity.inputs.reshaping import without_padding
from shardparity.inputs.signature import Signature


@dataclass
class UsualBatches:
    model: nn.Module
    spec: ModelSpec
    own: OwnInputs | None
    settings: Settings
    replicas: int
    needs_effect: bool = True

    def make(self, seed: int, samples: Samples, rows: int | None = None, number: int = 0) -> Batch:
        """`rows` are for each replica. `number` says which batch of a stream it is."""
        settings, replicas = self.settings, self.replicas
        # By default, two rows for each replica and one more, so that they get unequal numbers.
        rows = rows * replicas if rows else max(CHECKPOINT_ROWS if self.spec.is_checkpoint else ROWS, 2 * replicas + 1)
        has_fixed_shapes = settings.rows_multiple > 1
        rows = round_up(rows, settings.rows_multiple * replicas) if has_fixed_shapes else rows
        # A schedule that cuts rows evenly needs the micro-batches of a pass to be equally long, too.
        turn = number * len(EXTRA_LENGTHS) if has_fixed_shapes else number
        if self.own is None:
            batch = make_batch(base_of(self.model), self.spec, seed, samples, rows, turn, self.needs_effect)
            # By name alone, since `varied` leaves the usual calls as they are.
            if sides := [side for side in ("left", "right") if f"{side}-padding" in settings.skip_calls]:
                batch = without_padding(batch, Signature(self.model, self.spec, batch).tokens, sides)
            if settings.length_multiple > 1:
                batch = lengthened(batch, Signature(self.model, self.spec, batch).tokens, settings.length_multiple)
        elif self.own.can_vary:
            length = round_up(USUAL_LENGTH + EXTRA_LENGTHS[turn % len(EXTRA_LENGTHS)], settings.length_multiple)
            batch = Batch(self.own.arguments(rows, length, seed + number))
        else:
            batch = Batch(self.own.arguments()).rolled(number)
        require_different_rows(batch, replicas)
        return batch
