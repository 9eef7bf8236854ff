"""The models and plans that mutants are drawn for."""

from typing import Literal

from shardparity.config.base import Section
from shardparity.system.files import read_fixture

Kind = Literal["decoder", "encoder", "seq2seq", "image", "audio"]


class Host(Section):
    kind: Kind
    model: str
    plan: dict[str, int]

    def __str__(self) -> str:
        return f"{self.model}, {','.join(f'{axis}={degree}' for axis, degree in self.plan.items())}"


def share_out(count: int) -> list[tuple[Host, int]]:
    hosts = [Host.parse(row, "mutants.toml") for row in read_fixture("mutants.toml")["hosts"]]
    return [(host, len(range(turn, count, len(hosts)))) for turn, host in enumerate(hosts[:count])]
