"""DeepSpeed's ZeRO gives the optimizer flat partitions, and scales and clips them itself."""

from collections.abc import Callable
from typing import Any

import torch

from ..patching import after_import
from ..pieces import Local, Region, measured
from ..records import Clip
from . import splits
from .gradients import Gradients
from .optimizers import Cut, Optimizers
from .session import Session, watch


def follow(session: Session, gradients: Gradients, optimizers: Optimizers) -> None:
    zero = _Zero(session, gradients, optimizers)
    after_import("deepspeed.runtime.zero.stage_1_and_2", lambda module: zero.watch(module.DeepSpeedZeroOptimizer))
    after_import("deepspeed.runtime.zero.stage3", lambda module: zero.watch(module.DeepSpeedZeroOptimizer_Stage3))

    def clip(run: Callable[[Any], Any], engine: Any) -> Any:
        return gradients.clip(lambda _: run(engine), engine.module.parameters(), engine.gradient_clipping(), 2)

    after_import("deepspeed.runtime.engine", lambda module: watch(module.DeepSpeedEngine, "clip_fp32_gradients", clip))


class _Zero:
    def __init__(self, session: Session, gradients: Gradients, optimizers: Optimizers) -> None:
        self._session, self._gradients, self._optimizers = session, gradients, optimizers

    def watch(self, kind: type) -> None:
        watch(kind, "__init__", self._new)
        watch(kind, "step", self._step)
        watch(kind, "unscale_and_clip_grads", self._clip)

    def _new(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._gradients.is_followed_elsewhere = True
        init(*args, **kwargs)

    def _step(self, run: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        with session.recording():
            self._optimizers.cuts = self._cuts(zero)
            spent = {number for update in session.record.updates for number in update.passes}
            for number, backward in enumerate(session.record.passes):
                backward.scale = backward.scale if number in spent else float(zero.loss_scale)
        with self._optimizers.as_one_step():
            result = run(zero, *args, **kwargs)
        if zero.overflow:
            self._gradients.spend(set(session.weights.by_name))
        return result

    def _cuts(self, zero: Any) -> dict[int, dict[str, Cut]]:
        name, cuts = self._session.weights.name, dict[int, dict[str, Cut]]()
        if hasattr(zero, "fp32_partitioned_groups_flat"):
            for flat, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
                start, cuts[id(flat)] = 0, {}
                for weight in weights:
                    cuts[id(flat)][name(weight)] = _cut(start, splits.zero_3_region(weight))
                    start += weight.ds_tensor.ds_numel
            return cuts
        for flat, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True):
            cuts[id(flat)] = {}
            for weight in (each for each in weights if each._hp_mapping):
                own, within = weight._hp_mapping.lp_fragment_address, weight._hp_mapping.hp_fragment_address
                cuts[id(flat)][name(weight)] = _cut(within.start, Region.flat(weight.shape, own.start, own.numel))
        return cuts

    def _clip(self, run: Callable[..., None], zero: Any, which: Any, norm: Any) -> None:
        update = self._optimizers.merged
        assert update is not None
        with self._session.recording():
            if isinstance(which, int):
                flat = zero.fp32_partitioned_groups_flat[which]
            else:
                flat = next(each for each in zero.single_partition_of_fp32_groups if each.grad is which[0])
            cuts, scale = self._optimizers.cuts[id(flat)], float(zero.loss_scale)
            raw = {name: cut(flat.grad / scale if scale != 1 else flat.grad) for name, cut in cuts.items()}
            update.raw |= {name: self._session.put(part) for name, part in raw.items()}
            if zero.clip_grad > 0 and not update.clips:
                update.clips.append(Clip(float(zero.clip_grad), 2, {}, norm=float(norm) / scale))
            for clip in update.clips:
                clip.before |= {name: measured(part, 2) for name, part in raw.items()}
        run(zero, which, norm)
        with self._session.recording():
            for clip in update.clips:
                clip.after |= {name: measured(cut(flat.grad), 2) for name, cut in cuts.items()}


def _cut(start: int, region: Region) -> Cut:
    def cut(flat: torch.Tensor) -> Local:
        return Local(flat.detach()[start : start + region.numel].view(region.sizes), region)

    return cut
