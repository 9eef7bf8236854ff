"""The settings of an audit. No config file is read for them."""

import re
import shlex
from itertools import pairwise
from pathlib import PurePath
from typing import Annotated

from pydantic import Field

from shardparity.config.base import Integer, Number, Section
from shardparity.config.flags import Flag, common_flags
from shardparity.system.secrets import HIDDEN, is_secret_name, without_login

AUDIT_FLAGS = (
    Flag("steps", "N", "Optimizer steps to record. The default is 3."),
    Flag("timeout", "SECONDS", "How long the script may take for each step. The default is 600."),
    Flag("memory", "GIB", "The memory that the replay may take. The default is what is free."),
    Flag("folder", "FOLDER", "Where the records go until the audit ends. The default is the temporary folder."),
    Flag("name", "NAME", "What the results' ids call this audit. The default is the script's file name."),
    *common_flags("strict", "expectations", "hardware", "out"),
)
Text = Annotated[str, Field(min_length=1)]


class Audit(Section):
    command: tuple[str, ...]
    steps: Integer = Field(3, ge=1, le=10**6)
    timeout: Number = Field(600, gt=0, le=10**6)
    memory: Annotated[Number, Field(gt=0)] | None = None
    folder: Text | None = None
    name: Text | None = None
    strict: bool = False
    expectations: Text | None = None
    hardware: Text | None = None
    out: str | None = None

    @property
    def label(self) -> str:
        words = self.command
        modules = [word for flag, word in pairwise(words) if flag in ("-m", "--module")]
        scripts = [word for word in words if re.fullmatch(r"\S+\.(py|sh)", word)]
        return self.name or PurePath([*scripts, *reversed(modules), words[0]][0]).name

    def repeat_command(self) -> str:
        own = {name: getattr(self, name) for name in ("steps", "timeout", "memory", "folder", "name")}
        flags = [f"--{name}={value}" for name, value in own.items() if value != type(self).model_fields[name].default]
        return shlex.join(["shardparity", "audit", *flags, "--", *map(self.without_secrets, self.command)])

    def without_secrets(self, text: str) -> str:
        """A token that the command line holds must not reach a run file."""
        for secret in self._secrets():
            text = text.replace(secret, HIDDEN)
        return without_login(text)

    def _secrets(self) -> list[str]:
        words = [part for word in self.command for part in word.split()]
        pairs = [word.partition("=")[::2] for word in words]
        pairs += [(flag, value) for flag, value in pairwise(words) if flag.startswith("-")]
        named = (value for name, value in pairs if is_secret_name(re.sub(r"[-.]", "_", name.lstrip("-"))))
        return [value.strip("'\"") for value in named if len(value) > 5 and not value.startswith("-")]
