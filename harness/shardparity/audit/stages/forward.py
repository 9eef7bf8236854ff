"""The recorded outputs are the unsplit model's, from the same weights and inputs."""

import math

from ..noise import Distance
from ..pieces import UnjudgeableError
from ..records import BATCH_NORM
from ..replay import Output, Replay, unrepeatable_draws
from ..verdicts import MISMATCH, PASS, Difference, Judged, figure


def judge(replay: Replay) -> Judged:
    step, job = replay.step, replay.step.job
    if not replay.outputs:
        raise UnjudgeableError("no call of a module was seen, as when the whole step is compiled")
    if not all(math.isfinite(standard.noise.rms) for standard in replay.outputs.values()):
        raise UnjudgeableError("the unsplit model's outputs are not finite either")

    def name(key: Output) -> str:
        each, number, place = key
        return step.calls(each)[number].output_names[place]

    def error(key: Output, rank: int) -> Distance:
        recorded, exact = replay.whole_output(*key, rank=rank), replay.outputs[key].exact
        if recorded.shape != exact.shape:
            raise UnjudgeableError(f"{name(key)} has another shape on rank {rank}, which may hold a part of it")
        return Distance.between(replay.masked(key, recorded), exact)

    errors = {(key, rank): error(key, rank) for key in replay.outputs for rank in job.replicas[key[0].replica]}

    def ratios() -> dict[tuple[Output, int], float]:
        return {at: distance.over(replay.outputs[at[0]].noise) for at, distance in errors.items()}

    replay.settle(lambda: max(ratios().values()))
    (worst, rank), ratio = max(ratios().items(), key=lambda item: item[1])
    blind = [key for key, standard in replay.outputs.items() if standard.is_blind(replay.limit)]
    judged = Judged(PASS, "", ratio, replay.limit, len(errors), blind=sorted({name(key) for key in blind}))
    if BATCH_NORM in job.remarks and len(step.passes) > 1:
        judged.notes.append("batch norm takes the statistics of each call's rows alone, and so does the replay")
    if ratio <= replay.limit:
        if len(blind) * 2 > len(replay.outputs):
            raise UnjudgeableError("rounding alone moves the unsplit model's outputs so far that zeros would pass")
        return judged
    if reason := unrepeatable_draws(step):
        raise UnjudgeableError(reason)

    call, share = step.calls(worst[0])[worst[1]], errors[worst, rank].over(replay.outputs[worst].size)
    cure = "look at the plan that splits it, and at whatever casts or patches it"
    if call.draws:
        cure = "ranks that work together must be seeded alike for dropout; if they are, " + cure
    judged.outcome = MISMATCH
    judged.message = (
        f"{name(worst)} of {call.module} on rank {rank} differs from the unsplit model's by {figure(share)} of its "
        f"size, which is {figure(ratio)} times its noise; {cure}"
    )
    judged.differences = [
        Difference(name(key), own, f"is {figure(each)} times its noise off", each)
        for (key, own), each in ratios().items()
        if each > replay.limit
    ]
    return judged
