"""The folder through which the command, the script's ranks and the judge talk. It imports no torch."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PACKAGE = "shardparity_audit"
STAGES = ("start", "data", "forward", "objective", "gradients", "clipping", "update")


@dataclass(frozen=True)
class Request:
    steps: int
    memory: float
    """The bytes that the replay may take."""


@dataclass(frozen=True)
class Progress:
    """What a rank last said of itself."""

    rank: int
    size: int
    job: str
    steps: int
    is_over: bool
    python: str
    path: list[str]
    directory: str
    no_replay: str = ""
    """Why there will be none."""


@dataclass(frozen=True)
class Halt:
    """The script was stopped early, by a process that had recorded this many steps."""

    message: str
    steps: int


@dataclass
class Exchange:
    root: Path
    processes: Path = field(init=False)
    tensors: Path = field(init=False)
    stacks: Path = field(init=False)

    def __post_init__(self) -> None:
        self.processes, self.tensors, self.stacks = (self.root / name for name in ("processes", "tensors", "stacks"))

    def tell(self, name: str, message: Any) -> None:
        self.write(f"{name}.json", json.dumps(message, default=asdict).encode())

    def write(self, name: str, data: bytes) -> None:
        partial = self.root / f"{name}.{os.getpid()}.partial"
        partial.write_bytes(data)
        partial.replace(self.root / name)

    def read(self, name: str) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.root / f"{name}.json").read_bytes())
        return None

    def request(self) -> Request:
        return Request(**self.read("request"))

    def progress(self) -> list[Progress]:
        return [Progress(**told) for path in self.root.glob("rank-*.json") if (told := self.read(path.stem))]

    def halt(self) -> Halt | None:
        return Halt(**told) if (told := self.read("halt")) else None

    @property
    def is_closed(self) -> bool:
        return (self.root / "stop.json").exists() or not (self.root / "request.json").exists()
