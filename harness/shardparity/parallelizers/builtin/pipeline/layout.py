"""Which stage makes each call, and which stages hold each weight."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from shardparity.catalog.units import Units
from shardparity.parallelizers.builtin.pipeline.survey import Survey
from shardparity.system.errors import PlanError

SHARE_THE_REST = -1


@dataclass(frozen=True)
class Layout:
    stages: int
    ranks: int
    """Stages are dealt to the ranks in turn, so a rank may have several."""
    calls: dict[str, list[int]]
    """The stage of a unit's first call, its second, and so on. Calls after the last layer are `head`."""
    holders: dict[str, frozenset[int]]
    """By rank. A weight that several stages use is held for each of them."""
    unit_weights: dict[str, frozenset[str]]
    copied: frozenset[str]
    """The weights of which several stages hold the same rows."""

    @property
    def head(self) -> int:
        """Stands for the last stage where it works on the whole batch."""
        return self.stages

    def stage_of(self, unit: str, earlier_calls: int) -> int:
        planned = self.calls[unit]
        return planned[min(earlier_calls, len(planned) - 1)]

    def can_run(self, unit: str, stage: int) -> bool:
        return all(stage % self.ranks in self.holders[name] for name in self.unit_weights[unit])


def lay_out(
    model: nn.Module, units: Units, survey: Survey, layers_per_stage: list[int], ranks: int, spread: set[str]
) -> Layout:
    """Every stage holds some rows of the weights that `spread` names."""
    stages = len(layers_per_stage)
    names = {id(weight): name for name, weight in model.named_parameters()}
    unit_weights = {
        unit: frozenset(names[id(weight)] for weight in module.parameters()) for unit, module in units.modules.items()
    }
    calls: dict[str, list[int]] = defaultdict(list)
    holders: dict[str, set[int]] = defaultdict(set)

    def hold(weights: set[str] | frozenset[str], stage: int, onwards: bool = False) -> None:
        first = min(stage, stages - 1)
        for name in weights:
            holders[name].update(range(first, stages) if onwards else [first])

    # Every later stage runs the glue again, and so needs what the glue reads.
    hold(survey.opening_weights | spread, 0, onwards=True)
    for call, stage in zip(survey.calls, _stages_of_calls(survey, layers_per_stage), strict=True):
        calls[call.unit].append(stage)
        hold(call.weights | unit_weights[call.unit], stage)
        hold(call.glue_weights, stage, onwards=True)

    # A call that only training makes is made by whichever stage has been reached.
    reached, earlier = 0, Counter[str]()
    for call in survey.training_calls:
        if earlier[call.unit] >= len(calls[call.unit]):
            calls[call.unit].append(reached)
        reached = max(reached, calls[call.unit][earlier[call.unit]])
        earlier[call.unit] += 1
        hold(call.weights | unit_weights[call.unit], reached)
        hold(call.glue_weights, reached, onwards=True)

    # Other inputs may reach a unit that the survey did not. It goes where its weights are, or with its neighbour.
    neighbour = 0
    for unit, weights in unit_weights.items():
        if unit not in calls:
            placed = set.intersection(*(holders[name] for name in weights))
            calls[unit] = [min(placed, default=neighbour)]
            hold(weights, calls[unit][0])
        neighbour = calls[unit][-1]

    complete = {name: frozenset(stage % ranks for stage in holders[name] or range(ranks)) for name in names.values()}
    copied = frozenset(name for name, held_on in complete.items() if len(held_on) > 1) - spread
    return Layout(stages, ranks, dict(calls), complete, unit_weights, copied)


def _stages_of_calls(survey: Survey, layers_per_stage: list[int]) -> list[int]:
    """What comes between two layers stays with the first of them."""
    remaining = [stage for stage, count in enumerate(layers_per_stage) for _ in range(count)]
    stages, stage = [], 0
    for call in survey.calls:
        if call.is_layer:
            stage = remaining.pop(0)
        elif not remaining:
            stage = len(layers_per_stage)
        stages.append(stage)
    return stages


def allocate(layers: int, stages: int, wanted: Sequence[int] | None = None) -> list[int]:
    """Stages marked -1 share what the others leave, the later ones taking any extra. 0 is legal."""
    if wanted is None:
        if stages > layers:
            advice = f"use a pp of at most {layers}" if layers > 1 else "use a deeper model"
            raise PlanError(f"{stages} stages are more than the model's {layers} layers; {advice}")
        wanted = [SHARE_THE_REST] * stages
    given = sum(count for count in wanted if count != SHARE_THE_REST)
    sharing = [stage for stage, count in enumerate(wanted) if count == SHARE_THE_REST]
    if given > layers or (given < layers and not sharing):
        raise PlanError(
            f"layers_per_stage {list(wanted)} places {given} layers and the model has {layers}; "
            "make them add up, or give a stage -1 for the rest"
        )
    counts = list(wanted)
    for place, stage in enumerate(sharing):
        each, extra = divmod(layers - given, len(sharing))
        counts[stage] = each + (place >= len(sharing) - extra)
    return counts
