"""Measures the manual's figures at one commit: python benchmarks/figures.py COMMIT FOLDER [NAME...]

The commands of figures.toml run on an export of the commit, in new environments. Each NAME leaves its output and its
run files in FOLDER/COMMIT/NAME. One that has ended is not run again, so the work can be stopped and taken up later.
"""

import json
import os
import shlex
import subprocess
import sys
import time
import tomllib
import venv
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
# Wrong splits end with status 1, so no status stops the commands. The summary lists each that failed.
NOTE_FAILURES = """: > "$OUT/failed"; trap 'echo "status $?: $BASH_COMMAND" >> "$OUT/failed"' ERR\n"""


def export(commit: str, folder: Path) -> Path:
    name = subprocess.check_output(["git", "rev-parse", "--short", f"{commit}^{{commit}}"], cwd=REPOSITORY, text=True)
    tree = folder.resolve() / name.strip() / "tree"
    if not tree.exists():
        (unpacking := tree.with_name("unpacking")).mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name.strip()], cwd=REPOSITORY)
        subprocess.run(["tar", "-x"], input=archive, cwd=unpacking, check=True)
        unpacking.rename(tree)
    return tree


def programs_of(environment: str, tree: Path) -> Path:
    home = tree.parent / "environments" / environment
    if not (installed := home / "installed").exists():
        venv.create(home, clear=True, with_pip=True)
        words = shlex.split(TABLE["environments"][environment])
        subprocess.run([home / "bin/pip", "install", "--quiet", *words], cwd=tree, check=True)
        installed.touch()
    return home / "bin"


def measure(name: str, tree: Path) -> None:
    figure, out = TABLE["figures"][name], tree.parent / name
    if (ended := out / "ended").exists():
        return
    out.mkdir(exist_ok=True)
    path = os.pathsep.join([str(programs_of(figure.get("environment", "plain"), tree)), os.environ["PATH"]])
    variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    variables |= {"PATH": path, "OUT": str(out), "REPOSITORY": str(REPOSITORY)}
    variables |= {} if figure.get("downloads") else {"HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    with (out / "log").open("a") as log:
        script = NOTE_FAILURES + figure["run"]
        subprocess.run(["bash", "-Exc", script], cwd=tree, env=variables, stdout=log, stderr=log, check=False)
    ended.write_text(f"{(time.monotonic() - began) / 60:.1f} minutes")


def summary(out: Path) -> Iterator[str]:
    yield f"{out}: {(out / 'ended').read_text()}"
    yield from (f"  {line}" for line in (out / "failed").read_text().splitlines())
    for run_file in sorted(out.glob("*.json")):
        groups = defaultdict(list)
        for result in json.loads(run_file.read_bytes()).get("results", ()):
            groups[str(result["plan"] | result["plan_options"]), result["check"]].append(result)
        for (plan, check), results in sorted(groups.items()):
            outcomes = dict(Counter(result["outcome"] for result in results))
            ratios = [result["ratio"] for result in results if result["outcome"] == "pass" and result.get("ratio")]
            yield f"  {run_file.stem} {plan} {check}: {outcomes}, worst ratio of a pass {max(ratios, default=0):.2f}"


def main(commit: str, folder: str, *names: str) -> None:
    if unknown := [name for name in names if name not in TABLE["figures"]]:
        sys.exit(f"there is no figure '{unknown[0]}'; choose from {', '.join(TABLE['figures'])}")
    tree = export(commit, Path(folder))
    for name in names or TABLE["figures"]:
        measure(name, tree)
        print(*summary(tree.parent / name), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
