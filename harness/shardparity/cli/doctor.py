"""`shardparity doctor`: whether this machine can run a case at all."""

from dataclasses import replace
from typing import Any

from shardparity.cli.app import app, taking
from shardparity.cli.check import launched
from shardparity.config.base import FLAGS
from shardparity.config.call_kinds import VARIED
from shardparity.config.flags import common_flags
from shardparity.config.settings import Settings
from shardparity.processes.postmortem import JobFailedError
from shardparity.reporting.text import escape_terminal, explanation, headline
from shardparity.results.result import Outcome
from shardparity.run.matrix import QUICK_PLANS
from shardparity.run.session import Session

TRIAL = {"checks": "gradients", "skip_calls": VARIED, "timeout": 60}


@app.command()
@taking(*common_flags("device", "timeout"))
def doctor(**flags: Any) -> int:
    """Show devices, back ends and versions, and try a collective and a tiny model's splits."""
    settings = Settings.parse(TRIAL | {name: value for name, value in flags.items() if value}, FLAGS)
    with launched() as cluster, Session(settings, cluster) as session:
        return 0 if examine(session, cluster.launch.size if cluster else None) else 1


def examine(session: Session, size: int | None = None) -> bool:
    _show_the_machine(session)
    return _try_a_collective(session, size or max(2, len(session.environment["devices"]))) and _try_cases(session)


def _show_the_machine(session: Session) -> None:
    facts = {name: value for name, value in session.environment.items() if value is not None}
    facts["back ends"] = [name for name, is_there in session.catalog.back_ends().items() if is_there]
    for name, value in facts.items():
        print(escape_terminal(f"{name}: {', '.join(value) if isinstance(value, list) else value}"))


def _try_a_collective(session: Session, size: int) -> bool:
    try:
        answers = session.try_a_collective(size)
    except JobFailedError as error:
        print(escape_terminal(f"a collective on {size} ranks failed: {error}\n{error.details}"))
        return False
    for rank, (device, backend, is_right) in enumerate(answers):
        print(f"rank {rank} on {device} over {backend}: a sum and a gather came out {'right' if is_right else 'WRONG'}")
    return all(is_right for *_, is_right in answers)


def _try_cases(session: Session) -> bool:
    (case,) = session.select("LlamaForCausalLM").cases
    results = [session.run(replace(case, plan=plan)) for plan in QUICK_PLANS]
    for result in results:
        why = "" if result.outcome is Outcome.PASS else f"\n{explanation(result)}"
        print(f"{headline(result)}: {result.outcome}{why}")
    return all(result.outcome is Outcome.PASS for result in results)
