"""How far a check of real weights has come. The workers count its passes through the model in a file."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

_FILE = "progress.json"


@dataclass
class Passes:
    done: int = 0
    total: int = 0
    """0 until the first run has shown how many there are."""
    doing: str = "the unsplit model"

    @classmethod
    def read(cls, folder: Path | None) -> "Passes":
        with contextlib.suppress(OSError, ValueError):
            return cls(**json.loads((folder / _FILE).read_bytes())) if folder else cls()
        return cls()

    def write(self, folder: Path | None) -> None:
        with contextlib.suppress(OSError):
            if folder:
                (folder / _FILE).write_text(json.dumps(asdict(self)))

    def words(self, seconds: float) -> str:
        """Empty before the first pass."""
        if not self.done:
            return ""
        if self.done >= self.total:
            return f"{self.doing}, pass {self.done}"
        left = seconds * (self.total - self.done) / self.done
        time = f"{left / 60:.0f} min" if left > 90 else f"{max(10, round(left, -1)):.0f} s"
        return f"{self.doing}, pass {self.done} of {self.total}, about {time} left"


def count_a_pass(folder: Path | None, doing: str) -> None:
    passes = Passes.read(folder)
    Passes(passes.done + 1, passes.total, doing).write(folder)


def expect_runs(folder: Path | None, runs: int) -> None:
    """After the first, each of which makes as many passes."""
    passes = Passes.read(folder)
    Passes(passes.done, passes.total or passes.done * runs, passes.doing).write(folder)
