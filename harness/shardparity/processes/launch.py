"""What a launcher such as torchrun says through the environment."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from shardparity.system.errors import UsageError


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    device: int

    @classmethod
    def from_environment(cls) -> "Launch | None":
        """None unless there is a rank among several, and a place to meet."""
        size, rank = _number("WORLD_SIZE", "RANK_SIZE"), _number("RANK", "RANK_ID")
        if size is None or size < 2 or "SHARDPARITY_WORKER" in os.environ:
            return None
        if rank is None or rank >= size:
            raise UsageError(
                f"the environment gives {size} ranks, and no RANK below that; set it, or unset WORLD_SIZE and RANK_SIZE"
            )
        if not (os.environ.get("MASTER_ADDR") and _number("MASTER_PORT")):
            raise UsageError(
                f"the environment gives {size} ranks, and no place to meet; set MASTER_ADDR and MASTER_PORT"
            )
        device = _number("LOCAL_RANK", "DEVICE_ID")
        return cls(rank, size, rank if device is None else device)

    def store(self) -> Any:
        """The launcher's, or where it keeps none, one in rank 0."""
        dist = import_module("torch.distributed")
        try:
            store = next(dist.rendezvous("env://", self.rank, self.size))[0]
        except RuntimeError as error:
            raise UsageError(
                f"the ranks cannot meet: {str(error).splitlines()[0]}; check MASTER_ADDR and MASTER_PORT"
            ) from None
        return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)

    @property
    def variables(self) -> dict[str, str]:
        return {"SHARDPARITY_DEVICE": str(self.device), "LOCAL_RANK": str(self.device)}


def _number(*names: str) -> int | None:
    name = next((name for name in names if os.environ.get(name, "").strip()), None)
    if name and not os.environ[name].strip().isdecimal():
        raise UsageError(f"{name} is '{os.environ[name]:.40}'; set it to a whole number")
    return int(os.environ[name]) if name else None
