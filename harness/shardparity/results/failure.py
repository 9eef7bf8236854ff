"""What kept a case from running to its end."""

from dataclasses import dataclass

from shardparity.config.call_kinds import NO_CALL, MarkedCall
from shardparity.results.result import Finding, Outcome, Verdict


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    message: str
    details: str = ""
    missing: Finding | None = None
    """What the twin lacks, where the check could not go on without it."""
    call: MarkedCall = NO_CALL

    def verdict(self, so_far: Verdict | None = None) -> Verdict:
        """What differed before the ranks failed is reported too, so that one fault does not mask another."""
        own = Verdict(outcome=self.outcome, message=f"{self.message}{self.call}", details=self.details)
        if self.missing:
            known = so_far or own
            return known.model_copy(
                update={"findings": [*known.findings, self.missing], "wrong": [*known.wrong, self.missing.value]}
            )
        if not so_far or self.outcome.is_skip:
            return so_far or own
        if self.call.is_varied:
            # The split may not be meant for this call, and advice to skip it must not stand in for a wrong value.
            message = f"{so_far.message}. Later, {self.message} [call: {self.call.words}]"
            wrong = [*so_far.wrong, self.outcome.value]
            return so_far.model_copy(update={"message": message, "wrong": wrong, "details": self.details})
        return so_far.model_copy(update=own.model_dump(exclude_unset=True))
