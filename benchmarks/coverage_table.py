"""Writes docs/coverage.md from run files of the full profile: python benchmarks/coverage_table.py RUN..."""

import sys
from collections import Counter, defaultdict
from pathlib import Path

from shardparity import compat
from shardparity.cases.coverage import NO_EXPERTS
from shardparity.cases.spec import ModelSpec
from shardparity.catalog import classes
from shardparity.catalog.tiny import uses_a_recipe
from shardparity.results.result import Outcome, Result
from shardparity.results.run_file import Run

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"
AXES = ("pp", "tp", "fsdp", "ep")
CHECKS = ("forward", "roundtrip", "gradients")
TEXT = """# Coverage

`python benchmarks/coverage_table.py RUN...` writes this page from run files. It has the first class of each model type,
tiny, under the built-in parallelizer, with transformers {transformers} and torch {torch} on {device}{calls}.

The {types} types have {classes} such classes, since some share one. Of those, {covered} pass `forward` and `roundtrip`
at `--pp 2`, and {derived} of them need no recipe. A class runs once, with its own config. A run file puts it under one
type, so counting that file's types gives a lower figure.

{totals}

F, R and G stand for a pass of `forward`, `roundtrip` and `gradients`. A check with no letter and no remark was not run.

| Type | pp | tp | fsdp | ep | Recipe | Remarks |
|---|---|---|---|---|---|---|
{rows}
"""
Results = dict[tuple[str, str], Result]


def read(runs: list[Run]) -> dict[str, Results]:
    """By class. Where several runs have a case, the last one counts."""
    found: dict[str, Results] = defaultdict(dict)
    for result in (result for run in runs for result in run.results):
        is_standard = (result.source, result.parallelizer, result.dtype) == ("tiny", "builtin", "float32")
        if is_standard and list(result.plan.values()) == [2] and not (result.plan_options or result.variant):
            found[result.model][next(iter(result.plan)), result.check] = result
    return found


def passes(results: Results, axis: str, check: str) -> bool:
    return (axis, check) in results and results[axis, check].outcome is Outcome.PASS


def cell(results: Results, axis: str) -> str:
    return "".join(check[0].upper() for check in CHECKS if passes(results, axis, check))


def remarks(results: Results) -> str:
    failures = {result.message: result for result in reversed(results.values()) if result.outcome is not Outcome.PASS}
    # Of a failure with its cause in words and the same without, the first is enough.
    failures = {text: each for text, each in failures.items() if not any(own.endswith(f"; {text}") for own in failures)}
    lines = [f"{result.outcome}: {message}" for message, result in failures.items() if message != NO_EXPERTS]
    lines += sorted(
        {note.partition(",")[0] for each in results.values() for note in each.notes if "ran without" in note}
    )
    text = "; ".join(line.split("; ")[0][:170] for line in reversed(lines)) if results else "not run"
    return text.translate({ord(mark): f"&#{ord(mark)};" for mark in "|<>[]*`"})


def totals(specs: list[ModelSpec], found: dict[str, Results]) -> list[str]:
    lines = [
        "| Plan | Check | " + " | ".join(f"`{outcome}`" for outcome in Outcome) + " |",
        "|---" * (2 + len(Outcome)) + "|",
    ]
    for key in ((axis, check) for axis in AXES for check in CHECKS):
        results = (found[spec.class_name].get(key) for spec in specs)
        if counts := Counter(result.outcome for result in results if result and result.message != NO_EXPERTS):
            lines.append(f"| `--{key[0]} 2` | `{key[1]}` | " + " | ".join(str(counts[each]) for each in Outcome) + " |")
    return lines


def main() -> None:
    compat.quieten()
    runs = [Run.read(Path(name)) for name in sys.argv[1:]]
    found, environment, types = read(runs), runs[-1].environment, defaultdict(list)
    for spec in classes.leading_specs():
        types[spec.class_name].append(spec.model_type)
    specs = [classes.specs_by_class()[name] for name in types]
    skipped = ",".join(sorted({kind for run in runs for result in run.results for kind in result.skip_calls}))
    covered = [spec for spec in specs if cell(found[spec.class_name], "pp").startswith("FR")]
    with_recipe = {spec for spec in covered if uses_a_recipe(spec, classes.load_class(spec.class_name).config_class)}
    rows = (
        [names, *(cell(results, axis) for axis in AXES), "yes" * (spec in with_recipe), remarks(results)]
        for spec in specs
        for names, results in [(", ".join(types[spec.class_name]), found[spec.class_name])]
    )
    figures = {
        "types": sum(map(len, types.values())),
        "classes": len(specs),
        "covered": len(covered),
        "derived": len(covered) - len(with_recipe),
        "calls": skipped and f", and with `--skip-calls {skipped}`",
    }
    tables = {"totals": "\n".join(totals(specs, found)), "rows": "\n".join(f"| {' | '.join(row)} |" for row in rows)}
    PAGE.write_text(TEXT.format_map(environment | figures | tables), encoding="utf-8")


if __name__ == "__main__":
    main()
