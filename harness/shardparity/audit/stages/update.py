"""The step is the plain optimizer's, with the same settings everywhere, and the replicas still agree after it."""

import contextlib
import copy
import pickle
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..job import Job, Step, are_equal
from ..noise import Distance, Standard, fitted_factor, limit_for, nudged
from ..pieces import SAMPLE, Piece, UnjudgeableError
from ..records import Pieces, Update
from ..verdicts import MISMATCH, NOTHING, PASS, SKIP, Difference, Judged, figure, mismatch, some_of

LIMIT = 10.0
_NUDGED_RUNS = 3
_WORST_LAST = (NOTHING, PASS, SKIP, MISMATCH)
Values = dict[str, torch.Tensor]
States = dict[str, dict[str, Any]]
Move = tuple[torch.Tensor, torch.Tensor]
"""How far the script's step takes a weight, and how far the plain optimizer's does."""


class _Dtypes(TorchDispatchMode):
    """The coarsest rounding within."""

    eps = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
        return result


class Updates:
    """The plain optimizer keeps a state of its own from step to step, so a state that is lost or shared shows."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._states: dict[tuple[int, bool], States] = defaultdict(dict)
        self._whole_states: dict[int, States] = defaultdict(dict)

    def judge(self, step: Step) -> Judged:
        if fault := self._stale(step) or self._settings(step) or _resumed_apart(step) or _frozen_apart(step):
            return fault
        if gap := next(filter(None, (update.gap for update in step.updates)), None):
            return self._agreement(step) or Judged(SKIP, gap)
        ranks = range(len(step.updates) if step.updates[0].is_elementwise or self._job.is_split_by_hand else 1)
        try:
            verdicts = [self._plain(step, rank) for rank in ranks]
        except UnjudgeableError as error:
            return self._agreement(step) or Judged(SKIP, str(error))
        judged = max(verdicts, key=lambda each: (_WORST_LAST.index(each.outcome), each.ratio or 0))
        if judged.outcome != MISMATCH and (fault := self._agreement(step)):
            return fault
        if idle := self._in_no_optimizer(step):
            judged.notes.append(f"{some_of(idle)} get gradients, and no optimizer steps them")
        return judged

    def _in_no_optimizer(self, step: Step) -> list[str]:
        stepped = {name for record in self._job.records for update in record.updates for name in update.before}
        return sorted(step.updates[0].with_gradient - stepped)

    def _stale(self, step: Step) -> Judged | None:
        update, idle = step.updates[0], self._in_no_optimizer(step)
        if not (idle and any(name in self._job.loose and name not in update.used for name in update.before)):
            return None
        message = (
            f"{some_of(idle)} never change: the optimizer holds tensors that the model no longer has; "
            "create it after the model is sharded or moved"
        )
        return Judged(MISMATCH, message, differences=[Difference(name, 0, "is never stepped") for name in idle])

    def _settings(self, step: Step) -> Judged | None:
        firsts: dict[str, tuple[int, dict[str, Any]]] = {}
        for rank, update in enumerate(step.updates):
            for name, own in update.settings.items():
                other, first = firsts.setdefault(name, (rank, own))
                for key in (key for key, value in own.items() if isinstance(value, int | float | tuple)):
                    if own[key] != first.get(key) and name not in self._job.loose:
                        cure = (
                            "step the scheduler, and load its state, on every rank"
                            if key == "lr"
                            else "give every rank the same"
                        )
                        message = (
                            f"rank {rank} steps {name} with {key}={own[key]}, and rank {other} with {first.get(key)}"
                        )
                        return mismatch(key, rank, f"{message}; {cure}")
        return None

    def _agreement(self, step: Step) -> Judged | None:
        """By the next call, since a script may share out the weights after its optimizer's step."""
        job = self._job
        if job.is_split_by_hand:
            return None
        held = [update.settled for update in step.updates]
        if later := _next_weights(step):
            held = [
                {name: piece for name, piece in each.items() if name in own}
                for each, own in zip(later, held, strict=True)
            ]
        elif any(_changes_after(other) for other in job.steps):
            return None
        differing = [
            each for each in job.disagreements(held) if each[0] not in job.loose and _is_far(step, held, *each)
        ]
        if not differing:
            return None
        names, (_, one, other) = [name for name, *_ in differing], differing[0]
        message = f"the replicas have parted: ranks {one} and {other} now hold different values of {some_of(names)}"
        return Judged(
            MISMATCH,
            message,
            differences=[Difference(name, rank, f"differs from rank {first}'s") for name, first, rank in differing],
        )

    def _plain(self, step: Step, rank: int) -> Judged:
        update = step.updates[rank]
        before = self._values(step, rank, [each.before for each in step.updates])
        used = self._values(step, rank, [each.used for each in step.updates])
        after = self._values(step, rank, [each.after for each in step.updates])
        states = self._states[rank, False]
        earlier = states if update.is_elementwise else copy.deepcopy(states)
        with contextlib.nullcontext() if update.is_elementwise else (dtypes := _Dtypes()):
            rounded = self._stepped(step, rank, states, before, used)
        exact = self._stepped(step, rank, self._states[rank, True], before, used, torch.float64)
        standards = {name: Standard(values, torch.finfo(before[name].dtype).eps) for name, values in exact.items()}
        for name, standard in standards.items():
            standard.add_run(rounded[name])
            # Where a weight was zero, the rounding of the gradient and the state is all that there is.
            standard.noise = standard.noise.at_least(
                Distance.between(before[name], standard.exact).times(4 * standard.eps)
            )
        if not update.is_elementwise and dtypes.eps > torch.finfo(torch.float32).eps:
            # As Muon, which works in bfloat16 whatever the weights are. The limit for 16 bits holds then.
            for seed in range(_NUDGED_RUNS):
                others = {name: nudged(values, dtypes.eps, seed) for name, values in used.items()}
                for name, values in self._stepped(step, rank, copy.deepcopy(earlier), before, others).items():
                    noise = Distance.between(values, exact[name]).times(limit_for(torch.bfloat16) / LIMIT)
                    standards[name].noise = standards[name].noise.at_least(noise)
        if not all(standard.exact.isfinite().all() for standard in standards.values()):
            raise UnjudgeableError("the plain optimizer's step is not finite either")
        ratios = {name: standard.ratio(after[name]) for name, standard in standards.items()}
        moves = {name: (after[name].double() - before[name], exact[name] - before[name]) for name in exact}
        if update.is_elementwise and not self._job.no_replay:
            for name in filter(partial(_is_first_to_hold, step, rank), standards):
                ratio, move = self._whole(step, rank, name, standards[name])
                if ratio > max(LIMIT, ratios[name]):
                    ratios[name], moves[name] = ratio, move
        wrong = sorted((name for name, ratio in ratios.items() if ratio > LIMIT), key=lambda name: -ratios[name])
        blind = [name for name in used if standards[name].ratio(before[name]) <= LIMIT]
        judged = Judged(PASS, "", max(ratios.values(), default=0.0), LIMIT, len(ratios))
        if not wrong and len(blind) == len(used):
            return Judged(NOTHING, "the step is so small that leaving it out would pass, as with a learning rate of 0")
        if not wrong and self._job.no_replay and any(each.region.numel > SAMPLE for each in update.before.values()):
            return Judged(
                SKIP, f"{SAMPLE} elements of each weight are right, and the rest were not kept: {self._job.no_replay}"
            )
        if not wrong:
            return judged

        factor = fitted_factor(*moves[wrong[0]])
        cure = (
            "is the optimizer made anew, or its state reset?" if step.number > 1 else "look at what wraps or hooks it"
        )
        judged.outcome = MISMATCH
        judged.message = (
            f"on rank {rank}, the step of {some_of(wrong)} is not a plain {update.optimizer}'s: "
            f"the first moves {figure(factor or 0)} times as far; {cure}"
        )
        judged.differences = [
            Difference(each, rank, f"is {figure(ratios[each])} times its noise off", ratios[each]) for each in wrong
        ]
        return judged

    def _whole(self, step: Step, rank: int, name: str, standard: Standard) -> tuple[float, Move]:
        """Every element, against the plain step in the weight's own dtype. The sample's float64 run gave the noise."""
        before, used, after = (
            self._values(step, rank, [_only(name, getattr(each, which)) for each in step.updates], is_whole=True)
            for which in ("before", "used", "after")
        )
        plain = self._stepped(step, rank, self._whole_states[rank], before, used, is_whole=True)[name]
        ours, theirs = plain - before[name], after[name] - before[name]
        if torch.equal(plain, after[name]):
            return 0.0, (theirs, ours)
        noise = standard.noise.at_least(Distance.between(plain).times(standard.eps))
        noise = noise.at_least(Distance.between(ours).times(4 * standard.eps))
        worst = (theirs - ours).abs().argmax()
        return Distance.between(after[name], plain).over(noise), (theirs.view(-1)[worst], ours.view(-1)[worst])

    def _values(self, step: Step, rank: int, held: list[Pieces], is_whole: bool = False) -> Values:
        job, own = self._job, step.updates[rank]
        if own.is_elementwise:
            pieces = {name: piece for name in held[rank] if (piece := job.complete(held, name, rank))}
            return {name: job.store.get(piece) if is_whole else piece.sample for name, piece in pieces.items()}
        if job.is_split_by_hand:
            return {name: job.store.get(piece) for name, piece in held[rank].items()}
        if any(piece.region.is_flat for each in held for piece in each.values()):
            raise UnjudgeableError(f"{own.optimizer} is given flat partitions, and may not treat each element alone")
        return {name: job.whole(job.pieces(held, name, rank)) for name in held[rank]}

    def _stepped(
        self,
        step: Step,
        rank: int,
        states: States,
        before: Values,
        used: Values,
        dtype: torch.dtype | None = None,
        is_whole: bool = False,
    ) -> Values:
        update = step.updates[rank]

        def cast(values: torch.Tensor) -> torch.Tensor:
            return values.to(dtype if dtype and values.is_floating_point() else values.dtype, copy=True)

        for name in update.state.keys() & before.keys():
            states[name] = {}
            for key, value in update.state[name].items():
                if isinstance(value, Piece):
                    held = [{name: each.state[name][key]} if name in each.state else {} for each in step.updates]
                    value = cast(self._values(step, rank, held, is_whole)[name])
                states[name][key] = value.clone() if isinstance(value, torch.Tensor) else value

        weights = {name: torch.nn.Parameter(cast(values)) for name, values in before.items()}
        for name, values in used.items():
            weights[name].grad = values.to(weights[name].dtype, copy=True)
        if not weights:
            return {}
        try:
            kind, defaults, attributes = pickle.loads(update.pickled)
            optimizer = kind.__new__(kind)
            torch.optim.Optimizer.__init__(optimizer, _groups(update, weights), defaults)
            vars(optimizer).update(attributes)
            optimizer.state.update({weights[name]: states.setdefault(name, {}) for name in weights})
            optimizer.step()
        except Exception as error:
            raise UnjudgeableError(f"{update.optimizer} cannot run unsplit: {type(error).__name__}: {error}") from error
        states |= {name: optimizer.state[weight] for name, weight in weights.items()}
        return {name: weight.detach() for name, weight in weights.items()}


def _resumed_apart(step: Step) -> Judged | None:
    held = [{name: bool(state) for name, state in update.state.items()} for update in step.updates]
    for rank, own in enumerate(held):
        lacking = (
            other for other, theirs in enumerate(held) if any(own[name] > theirs[name] for name in own.keys() & theirs)
        )
        if (other := next(lacking, None)) is not None and not step.updates[rank].gap:
            words = f"the optimizer has a state on rank {rank}, and none on rank {other}; load it on every rank"
            return mismatch("state", other, words)
    return None


def _frozen_apart(step: Step) -> Judged | None:
    """As the next step finds them."""
    job, version = step.job, step.updates[0].version + 1
    differing = (
        [] if job.is_split_by_hand else list(job.disagreements([each.frozen.get(version, {}) for each in job.records]))
    )
    if not differing:
        return None
    names, (_, one, other) = [name for name, *_ in differing], differing[0]
    words = f"ranks {one} and {other} go on with different values of {some_of(names)}; update that model on every rank"
    return mismatch(names[0], other, words)


def _only(name: str, pieces: Pieces) -> Pieces:
    return {name: pieces[name]} if name in pieces else {}


def _is_first_to_hold(step: Step, rank: int, name: str) -> bool:
    """The others must then agree with this rank, bit for bit."""
    region = step.updates[rank].before[name].region
    return region.numel > SAMPLE and not any(
        name in other.before and other.before[name].region == region for other in step.updates[:rank]
    )


def _groups(update: Update, weights: dict[str, Any]) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, weight in weights.items():
        groups.setdefault(repr(update.settings[name]), update.settings[name] | {"params": []})["params"].append(weight)
    return list(groups.values())


def _next_weights(step: Step) -> list[Pieces] | None:
    version = step.updates[0].version
    later = [
        next((own for at, own in sorted(record.weights.items()) if at > version), None) for record in step.job.records
    ]
    return [each for each in later if each] if all(later) else None


def _changes_after(step: Step) -> bool:
    """Whether the script itself changes the weights between the step and the next call."""
    pairs = zip(_next_weights(step) or [], step.updates, strict=False)
    return any(
        name in later and not are_equal(piece, later[name])
        for later, own in pairs
        for name, piece in own.settled.items()
    )


def _is_far(step: Step, held: list[Pieces], name: str, one: int, other: int) -> bool:
    """Ranks that work together each compute a shared weight's gradient, and on an accelerator not to the bit."""
    if other not in step.job.records[one].together:
        return True
    first, second = held[one][name].sample, held[other][name].sample
    return Distance.between(first, second).over(Distance.between(first).times(torch.finfo(first.dtype).eps)) > LIMIT
