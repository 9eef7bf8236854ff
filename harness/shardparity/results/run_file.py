"""A run's results, and the JSON file that keeps them."""

import contextlib
import json
import os
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from shardparity.cases.sharding import Share
from shardparity.results.qualification import Qualification
from shardparity.results.result import AUDIT, Outcome, Result
from shardparity.system.errors import UsageError
from shardparity.system.files import decode_text, read_bytes, require_shallow, too_deep, write_atomically, writing

SCHEMA = 1
MAX_BYTES = 2**30
FOLDER = Path("reports")
# The file is written after every result. Once that takes longer than this, it gets a twentieth of the run's time.
_QUICK_SAVE_SECONDS = 0.05
_WORK_FOR_A_SAVE = 20


class _Document(BaseModel):
    started: Annotated[datetime, AfterValidator(lambda time: time if time.tzinfo else time.replace(tzinfo=UTC))]
    complete: bool = False
    environment: dict[str, Any]
    results: list[Result]
    shard: Share | None = None
    digest: str | None = None
    qualification: Qualification | None = None
    sources: dict[str, str] | None = None


@dataclass
class Run:
    path: Path
    environment: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    complete: bool = False
    shard: Share | None = None
    digest: str | None = None
    """Of the settings that decide the outcomes."""
    qualification: Qualification | None = None
    sources: dict[str, str] | None = None
    """The digests of the code and data that the results rest on."""
    _next_save: float = float("-inf")
    _texts: dict[int, tuple[Result, str]] = field(default_factory=dict)

    @classmethod
    def start(cls, out: str | None) -> "Run":
        """Begin a run, refusing now a file that could not be written at its end."""
        default = FOLDER / f"run-{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.getpid()}.json"
        path = Path(out or default).expanduser()
        try:
            path.resolve()
        except (OSError, RuntimeError) as error:
            raise UsageError(f"cannot write the run file {path}: {error}; change --out") from None
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write the run file {path}: it is not a plain file; name a file with --out")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"cannot write the run file {path}: {folder} is not a writable folder; change --out")
        if path.is_file() and path.stat().st_size and not _is_run_file(path):
            raise UsageError(f"{path} exists and is not a run file; remove it, or choose another --out")
        return cls(path)

    @classmethod
    def read(cls, path: Path) -> "Run":
        return cls.parse(read_bytes(path, MAX_BYTES), path)

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "Run":
        advice = "give a file that check, run or pytest wrote"
        text = decode_text(data, str(path))
        try:
            document = json.loads(text)
            if type(document["schema"]) is not int:
                raise ValueError
            if document["schema"] != SCHEMA:
                raise UsageError(
                    f"{path} has schema {document['schema']!r:.20}, not {SCHEMA}; upgrade shardparity to read it"
                )
            run = cls(path, **dict(_Document.model_validate(document)))
            require_shallow([run.environment, *([each.options, each.plan_options] for each in run.results)], path)
            return run
        except UsageError:
            raise
        except RecursionError:
            raise too_deep(path) from None
        except (ValueError, KeyError, TypeError) as error:
            ends_early = text.startswith('{\n "schema"') and not text.endswith(("\n}", "\n}\n"))
            if isinstance(error, json.JSONDecodeError) and ends_early:
                raise UsageError(f"{path} is truncated; copy or download the whole run file again") from None
            raise UsageError(f"{path} is not a run file, or is damaged; {advice}") from None

    @property
    def hardware(self) -> str:
        return str(
            self.environment.get("hardware") or ", ".join(map(str, self.environment.get("devices", ["unknown"])))
        )

    @property
    def series(self) -> str:
        """Runs are compared with those that have the same. Each audited script is a series of its own."""
        is_audit = self.results and all(result.source == AUDIT for result in self.results)
        return f"{self.hardware}, audit of {self.results[0].location}" if is_audit else self.hardware

    @property
    def exit_status(self) -> int:
        passed = any(result.outcome is Outcome.PASS for result in self.results)
        return 0 if passed and all(result.expected for result in self.results) else 1

    def is_same(self, other: "Run") -> bool:
        """As a run is in its own file and in a history."""
        return abs(self.started - other.started).total_seconds() < 1 and self.as_bytes() == other.as_bytes()

    def add(self, result: Result) -> None:
        self.results.append(result)
        if time.monotonic() >= self._next_save:
            self.save(complete=False)

    def save(self, complete: bool) -> None:
        self.complete, began = complete, time.monotonic()
        with self.writing():
            write_atomically(self.path, self.as_bytes())
        seconds = time.monotonic() - began
        self._next_save = time.monotonic() + _WORK_FOR_A_SAVE * seconds * (seconds > _QUICK_SAVE_SECONDS)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(f"the run file {self.path}", "change --out")

    def as_bytes(self) -> bytes:
        document = {
            "schema": SCHEMA,
            "started": self.started.isoformat(timespec="seconds"),
            "complete": self.complete,
            **({"shard": self.shard.model_dump()} if self.shard else {}),
            **({"digest": self.digest} if self.digest else {}),
            "environment": self.environment,
            **({} if self.sources is None else {"sources": dict(sorted(self.sources.items()))}),
            **({"qualification": self.qualification.model_dump(mode="json")} if self.qualification else {}),
        }
        opening = json.dumps(document, indent=1, allow_nan=False).removesuffix("\n}")
        results = ",\n".join(map(self._text_of, self.results))
        return f'{opening},\n "results": [\n{results}\n ]\n}}\n'.encode()

    def _text_of(self, result: Result) -> str:
        """Made once, however often the file is written."""
        if id(result) not in self._texts:
            text = json.dumps({"id": result.id} | result.model_dump(mode="json"), indent=1, allow_nan=False)
            self._texts[id(result)] = result, "  " + text.replace("\n", "\n  ")
        return self._texts[id(result)][1]


def _is_run_file(path: Path) -> bool:
    try:
        document = json.loads(read_bytes(path, MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(document, dict) and {"schema", "results"} <= document.keys()
