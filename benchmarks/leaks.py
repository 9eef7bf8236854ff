"""The descriptors and threads of warm ranks over many pipeline training cases: python benchmarks/leaks.py [CASES]"""

import sys

import psutil

from shardparity.config.settings import Settings
from shardparity.processes.remote import Remote
from shardparity.run.session import Session


class Holdings:
    def count(self) -> tuple[int, int, int]:
        process = psutil.Process()
        return process.pid, process.num_fds(), process.num_threads()


def main(count: int) -> None:
    settings = Settings(checks=("training",), skip_calls=("varied",), training={"steps": 2})
    with Session(settings) as session:
        (case,) = session.select("GPT2LMHeadModel").cases
        for number in range(1, count + 1):
            outcome = session.run(case).outcome
            if number in (1, count):
                held = session.on_ranks(Remote[Holdings]("leaks:Holdings"), lambda rank: rank.count(), case)
                print(outcome, "(process, descriptors, threads) by rank:", held)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 300)
