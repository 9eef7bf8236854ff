"""The manual's commands do what it shows, and its generated pages are those of this code."""

import os
import re
import runpy
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest


def steps(page: Path) -> Iterator[tuple[str, list[str]]]:
    """Each command of a console block with the output below it, and each diff block."""
    for language, block in re.findall(r"^```(console|diff)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "diff":
            yield "diff", block.splitlines()
        else:
            for command, *shown in map(str.splitlines, re.split(r"^\$ ", block, flags=re.M)[1:]):
                yield command, shown


def plain(text: str) -> str:
    """Line breaks, column widths and ratios differ between terminals and processors."""
    return re.sub(r"pass \d+\.\d", "pass RATIO", " ".join(text.replace("─", "").split()))


def assert_shows(output: str, shown: list[str]) -> None:
    rest = plain(output)
    for piece in filter(None, (plain(piece) for line in shown for piece in line.split("..."))):
        assert piece in rest, output
        rest = rest.partition(piece)[2]


def apply(diff: list[str], file: Path) -> None:
    old, new = ("".join(f"{line[1:]}\n" for line in diff if line[0] != other) for other in "+-")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_readme_and_the_tutorial_show_real_output(
    shardparity: Callable[..., Any], folder: Path, project_root: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """One test, since the two pages share a command that is then run once."""
    shutil.copytree(project_root / "examples", folder / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    # torchrun takes a free port on loopback, so that other tests can run meanwhile.
    monkeypatch.setenv("PET_STANDALONE", "1")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    finished: dict[str, Any] = {}
    copy = Path()
    for command, shown in (*steps(project_root / "README.md"), *steps(project_root / "docs/tutorial.md")):
        program, *words = shlex.split(command, comments=True)
        if program == "cp":
            copy = Path(shutil.copy(*words))
        elif program == "diff":
            apply(shown, copy)
        elif program == "shardparity":
            if command not in finished:
                finished[command] = shardparity(*words, diagnosis=True, varied=True)
            done = finished[command]
            assert done.status == ("# exits with 1" in command), done.out + done.err
            assert_shows(done.out, shown)
        else:
            # The audits run the same script under it.
            assert program == "torchrun"
    assert [command.split()[1] for command in finished] == ["audit", "check", "doctor", "audit"]


def test_the_generated_pages_are_current(project_root: Path) -> None:
    for path, text in runpy.run_path(str(project_root / "tools/write_reference.py"))["pages"]().items():
        assert path.read_text() == text, "run: python tools/write_reference.py"
