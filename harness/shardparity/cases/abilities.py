"""What a parallelizer can do, as learned before any case runs."""

from dataclasses import dataclass

METHODS = ("parallelize", "from_pretrained", "deparallelize", "save_pretrained", "declines")


@dataclass(frozen=True)
class Abilities:
    methods: frozenset[str]
    unsupported_checks: dict[str, str]
    """With the reason for each."""
    classes: tuple[str, ...]
    """The pretrained classes of a registry, which a run takes where no model is named."""
    models: dict[str, bytes]
    """What its module and the imports have registered, pickled."""


def splits_as_it_loads(methods: frozenset[str]) -> bool:
    return "from_pretrained" in methods and "parallelize" not in methods
