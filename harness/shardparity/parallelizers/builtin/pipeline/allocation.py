"""How many layers each stage gets."""

from collections.abc import Sequence

from shardparity.system.errors import PlanError

SHARE_THE_REST = -1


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
