"""Known failures, in a TOML file that the parallelizer's owner keeps."""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Self

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from shardparity.config.base import Integer, Section, folded
from shardparity.results.result import Outcome, Result, kind_of
from shardparity.system.errors import UsageError, suggestion
from shardparity.system.files import fixture_path, read_toml_text

SCHEMA = 1
MAX_BYTES = 16 * 2**20
Environment = Mapping[str, Any]


def _outcome(word: str) -> str:
    if word not in list(Outcome):
        raise ValueError(f"'{word}' is no outcome; {suggestion(word, Outcome)}")
    return word


def _specifier(text: str) -> str:
    text = f"=={text.removesuffix('.*')}.*" if re.fullmatch(r"\d+(\.\d+)*(\.\*)?", text) else text
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError(f"'{text}' is no range of versions; write it like '>=5.27,<5.28'") from None
    return text


OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Words = Annotated[str, StringConstraints(min_length=1)]
Patterns = Annotated[tuple[Words, ...], OneOrMany]


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    # Atomic groups, so that no number of stars makes a match slow.
    first, *rest = map(re.escape, pattern.split("*"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


def fits(text: str, patterns: Iterable[str]) -> bool:
    """`*` stands for anything, and nothing else is special, since ids and names hold brackets."""
    return any(_compiled(pattern).fullmatch(text) for pattern in patterns)


class Expectation(Section):
    case: Patterns
    except_: Patterns = Field((), alias="except")
    outcome: Annotated[tuple[Annotated[str, BeforeValidator(folded), AfterValidator(_outcome)], ...], OneOrMany]
    values: Annotated[Patterns, Field(min_length=1), AfterValidator(lambda names: tuple(map(kind_of, names)))] = ()
    message: Patterns = ()
    versions: dict[str, Annotated[Words, AfterValidator(_specifier)]] = Field(default_factory=dict)
    hardware: Patterns = ()
    reason: Words

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.case and set(self.outcome) - {Outcome.PASS}):
            raise ValueError("an entry needs a case, and an outcome other than pass; add them, or remove it")
        return self

    def holds_in(self, environment: Environment) -> bool:
        devices = [
            str(name).lower()
            for name in (environment.get("device"), environment.get("hardware"), *environment.get("devices", ()))
        ]
        if self.hardware and not any(fits(name, map(str.lower, self.hardware)) for name in devices):
            return False
        return all(_has_version(environment, package, wanted) for package, wanted in self.versions.items())

    def names(self, case_id: str) -> bool:
        return fits(case_id, self.case) and not fits(case_id, self.except_)

    def foresees(self, result: Result) -> bool:
        """Whether the result has this failure, whatever else it has."""
        if result.outcome not in self.outcome or result.outcome is Outcome.PASS:
            return result.outcome in self.outcome
        has_message = not self.message or fits(result.message, (f"*{part}*" for part in self.message))
        is_about_values = self.values and result.outcome is Outcome.MISMATCH
        return has_message and (not is_about_values or any(fits(name, self.values) for name in result.wrong))

    def covers(self, name: str, outcome: Outcome) -> bool:
        """A crash or a hang after a mismatch is another fault, so an entry has to name it."""
        if self.values:
            return fits(name, self.values)
        return outcome is Outcome.MISMATCH and (name not in (Outcome.ERROR, Outcome.TIMEOUT) or name in self.outcome)


class _File(Section):
    schema_: Integer = Field(SCHEMA, alias="schema")
    expect: tuple[Expectation, ...] = ()


class Expectations:
    def __init__(self, name: str, entries: Sequence[Expectation]) -> None:
        self.name, self.entries = name, entries

    @classmethod
    def load(cls, name: str | None) -> "Expectations":
        """A file, or the name of one that is shipped."""
        if name is None:
            return cls("", ())
        path = fixture_path(f"expectations/{name}.toml") if is_shipped(name) else Path(name).expanduser()
        return cls.parse(read_toml_text(path, MAX_BYTES), name)

    @classmethod
    def parse(cls, text: str, name: str) -> "Expectations":
        document = tomllib.loads(text)
        if type(schema := document.get("schema")) is int and schema != SCHEMA:
            raise UsageError(f"{name} has schema {schema}, and this release reads {SCHEMA}; upgrade shardparity")
        if isinstance(document.get("expect"), dict):
            raise UsageError(f"{name} has [expect] as one table; write each entry as [[expect]]")
        return cls(name, _File.parse(document, name).expect)

    def naming(self, result: Result, environment: Environment) -> list[Expectation]:
        return [entry for entry in self.entries if entry.names(result.id) and entry.holds_in(environment)]

    def judge(self, result: Result, environment: Environment) -> Result:
        entries = self.naming(result, environment)
        met = [entry for entry in entries if entry.foresees(result)]
        new = unforeseen(result, met)
        if met and not new:
            reasons = "; ".join(dict.fromkeys(entry.reason for entry in met))
            return result.model_copy(update={"expected": True, "expectation": reasons, "diagnosis": None})
        if not entries or (result.outcome.is_skip and result.expected):
            return result
        listed = (met or entries)[0]
        if result.outcome is Outcome.PASS:
            message = f"{self.name} expects {' or '.join(listed.outcome)} ({listed.reason}); remove the case from it"
            return result.model_copy(update={"expected": False, "expectation": listed.reason, "message": message})
        why = f"which does not cover '{new[0]}'" if met else "but this failure is another"
        note = f"{self.name} has a known failure for this case ({listed.reason}), {why}"
        return result.model_copy(update={"notes": [*result.notes, note]})

    def unmatched(self, results: Sequence[Result], environment: Environment) -> list[Expectation]:
        """Leaves out the entries that are for other hardware, or for other versions of a package that is installed."""

        def is_matched(entry: Expectation) -> bool:
            named = (result for result in results if entry.names(result.id))
            return any(entry.foresees(result) or not result.expected for result in named)

        def is_misspelt(entry: Expectation) -> bool:
            return any(_version(environment, package) is None for package in entry.versions)

        return [
            each for each in self.entries if is_misspelt(each) or (each.holds_in(environment) and not is_matched(each))
        ]


def is_shipped(name: str) -> bool:
    return not Path(name).is_file() and name in (path.stem for path in fixture_path("expectations").glob("*.toml"))


def unforeseen(result: Result, entries: Sequence[Expectation]) -> list[str]:
    """The wrong values that none of the entries covers, so that a new fault cannot hide behind a known one."""
    return [name for name in result.wrong if not any(entry.covers(name, result.outcome) for entry in entries)]


def _has_version(environment: Environment, package: str, wanted: str) -> bool:
    present = _version(environment, package)
    return present is not None and SpecifierSet(wanted).contains(present, prereleases=True)


def _version(environment: Environment, package: str) -> str | None:
    try:
        return str(environment.get(package) or metadata.version(package))
    except (metadata.PackageNotFoundError, ValueError):
        return None
