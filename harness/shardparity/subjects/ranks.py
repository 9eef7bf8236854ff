"""Where a subject stands among the ranks. Every method is collective."""

from dataclasses import dataclass

import torch.distributed as dist

from shardparity.config.plan import Plan
from shardparity.tensors.gathering import Item, from_every_rank
from shardparity.tensors.mesh import place_along, replica_of


@dataclass
class Ranks:
    """As it stands, the one process of the reference."""

    replica: int
    replicas: int
    stage: int = 0
    rank: int = 0
    is_last: bool = True
    may_be_silent: bool = False
    """It is an early stage of a pipeline that may answer on its last stage alone."""

    def any(self, condition: bool) -> bool:
        return any(self._gather(condition))

    def agree_in_replica(self, value: object) -> bool:
        return all(other == value for replica, other in self._gather((self.replica, value)) if replica == self.replica)

    def from_same_stage(self, value: Item) -> list[Item]:
        """From the ranks that work on this one's rows and layers."""
        place = (self.replica, self.stage)
        return [each for other, each in self._gather((place, value)) if other == place]

    def trained_here(self, replicas: int) -> list[int]:
        """The reference trains on the rows of every replica, one replica after another."""
        return list(range(replicas))

    def across_replicas(self, losses: list[float], of_shared_rows: bool = False) -> list[float]:
        return losses * self.replicas if of_shared_rows else losses

    def _gather(self, value: Item) -> list[Item]:
        return [value]


class MeshRanks(Ranks):
    def __init__(self, plan: Plan, answers_on_every_stage: bool) -> None:
        rank, self._plan = dist.get_rank(), plan
        stage = place_along(plan, "pp", rank)
        is_last, may_be_silent = rank == plan.world_size - 1, stage < plan.pp - 1 and not answers_on_every_stage
        super().__init__(replica_of(plan, rank), plan.replicas, stage, rank, is_last, may_be_silent)

    def trained_here(self, replicas: int) -> list[int]:
        return [self.replica % replicas]

    def across_replicas(self, losses: list[float], of_shared_rows: bool = False) -> list[float]:
        if self.replicas == 1:
            return losses
        by_replica = {replica_of(self._plan, rank): each for rank, each in enumerate(self._gather(losses))}
        return [loss for _, each in sorted((by_replica | {self.replica: losses}).items()) for loss in each]

    def _gather(self, value: Item) -> list[Item]:
        return from_every_rank(value)
