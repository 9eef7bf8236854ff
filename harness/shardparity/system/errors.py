"""Errors that have a meaning for the verdict, and the wording that they share."""

import contextlib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches


class UsageError(ValueError):
    """A wrong call or file. The message is one line: the cause, then the way out."""


class PlanError(UsageError):
    """The plan does not fit the model. The message leaves it to the caller to name the model."""


class OutputError(Exception):
    """A model returned nothing that the check can use. Of a twin, that is a failure."""


class UnavailableError(Exception):
    """The unsplit model cannot be built or cannot do this, so parallelism is not to blame."""


class UnjudgeableError(UnavailableError):
    """One value of the unsplit model is no standard for anything. If its call is optional, the others still are."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class UnsupportedError(Exception):
    """The harness cannot take this check through what the parallelizer gave it. Never the parallelizer's to raise."""


class DeviceError(Exception):
    """The device fails without any split. Like any error in a worker, it has that worker replaced."""


class MissingError(Exception):
    """The twin lacks something that the unsplit model has, and without which the check cannot go on."""

    def __init__(self, value: str, message: str, rank: int) -> None:
        super().__init__(value, message, rank)
        self.value, self.message, self.rank = value, message, rank


class ParityWarning(UserWarning):
    """Something that a parallelizer wants known. The harness adds it to the result's notes."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """What to say after rejecting `word`: the nearest right one, or else all of them."""
    choices = list(choices)
    match = nearest(word, choices)
    return f"did you mean '{match}'?" if match else f"use one of: {', '.join(choices)}"


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def one_line(error: BaseException, limit: int = 300) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return text if len(text) <= limit else text[: limit - 3] + "..."


@contextlib.contextmanager
def refusing(cause: str, advice: str, limit: int = 300) -> Iterator[None]:
    """Around the user's code or data. What that raises is told between the cause and the advice."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{cause} {one_line(error, limit)}; {advice}") from None
