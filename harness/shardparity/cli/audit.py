"""The command that checks a training script as it is."""

from typing import Annotated, Any

import typer

from shardparity.cli.app import app, console, taking
from shardparity.config.audit import AUDIT_FLAGS, Audit
from shardparity.config.base import FLAGS
from shardparity.config.flags import given
from shardparity.config.settings import Settings
from shardparity.reporting.audits import print_audit
from shardparity.reporting.text import say
from shardparity.results.expectations import Expectations
from shardparity.results.recording import recorded
from shardparity.run.auditing import audit_run


@app.command(options_metavar="[OPTIONS] --", context_settings={"allow_interspersed_args": False})
@taking(*AUDIT_FLAGS)
def audit(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="Such as torchrun train.py.")],
    **flags: Any,
) -> int:
    """Check that a training script's ranks take the step that one device would.

    The command runs as it is, and is killed once its first optimizer steps are recorded. No config file is read.

    Each result has the id audit:NAME/STAGE, so give two audits of one script different names. diff, report and expect
    take the run file. The value of a flag such as --hf_token is left out of it.
    """
    settings, terminal = Audit.parse(given(flags) | {"command": command}, FLAGS), console()
    expectations = Expectations.load(settings.expectations)
    with recorded(Settings(out=settings.out)) as recording, terminal.status("auditing"):
        judged = audit_run(settings, expectations, lambda line: say(terminal, line))
        recording.is_unused = judged is None
        if judged:
            recording.run.environment, recording.run.results = judged
            recording.run.complete = True
    if judged is None:
        say(terminal, "this machine's ranks are done; the audit on rank 0's machine has the verdict")
        return 0
    print_audit(terminal, recording.run, expectations)
    return recording.run.exit_status
