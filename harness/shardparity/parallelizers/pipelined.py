"""The mixin that turns a pretrained class into a pipelined one."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, cast

from torch import nn

from shardparity import compat
from shardparity.catalog.copying import copy_of
from shardparity.config.plan import Plan
from shardparity.config.training import Training
from shardparity.parallelizers.builtin import BuiltinParallelizer
from shardparity.parallelizers.mesh import join_world, mesh_for
from shardparity.parallelizers.protocol import Context, Parallelizer
from shardparity.parallelizers.training.trainer import Trainer
from shardparity.system.errors import PlanError, UsageError


class PipelinedModel:
    """The mixin that gives a model class `parallelize()` and `deparallelize()`, by default with the built-in splits.

    `pipelined_class` makes such a class on demand. In one of your own, put the mixin before the pretrained class. Until
    `parallelize()`, an instance is the plain model, with the same weights under the same names. Misuse raises
    `UsageError`.
    """

    parallelizer: ClassVar[Parallelizer] = BuiltinParallelizer()
    """What splits the model, which it must do in place."""

    plan: Plan
    """How the model is to be split."""
    example_inputs: Mapping[str, Any] | None = None
    """Set this before `parallelize()` for a model whose inputs cannot be made from its config."""
    _context: Context | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, nn.Module):
            compat.capture_outputs_like(cls, cls._plain_class())

    @classmethod
    def from_transformers(cls, model: nn.Module, plan: Plan | Mapping[str, Any]) -> Self:
        """A pipelined copy of `model`, which shares no storage with it."""
        if isinstance(model, PipelinedModel) and model.is_parallelized:
            raise UsageError("this model is split; call deparallelize() before copying it")
        if not isinstance(model, cls._plain_class()):
            raise UsageError(
                f"{cls.__name__} needs a {cls._plain_class().__name__}, not a {type(model).__name__}; "
                "get the right class from pipelined_class(type(model))"
            )
        return cls._adopt(copy_of(model), Plan.parse(plan, "plan"))

    @classmethod
    def from_pretrained_transformers(cls, name: str, plan: Plan | Mapping[str, Any], **kwargs: Any) -> Self:
        """Load a hub id or a folder. Further arguments go to `from_pretrained`."""
        plan = Plan.parse(plan, "plan")
        return cls._adopt(cls._plain_class().from_pretrained(name, **kwargs), plan)

    @property
    def is_parallelized(self) -> bool:
        """Whether the model is split now."""
        return self._context is not None

    def parallelize(self, **options: Any) -> Self:
        """Splits the model in place, and returns it. Every rank must call it.

        It uses the default process group, and joins torchrun's if there is none. In eval mode, the plan's settings for
        inference apply. The built-in splits take `layers_per_stage` and `microbatches` as options.
        """
        if self.is_parallelized:
            raise UsageError("this model is already split; call deparallelize() first")
        module = cast(nn.Module, self)
        plan = self.plan.for_training() if module.training else self.plan.for_inference()
        if not (self.plan.splits or self.plan.for_inference().splits):
            raise PlanError("the plan splits nothing; give it a degree above 1, such as Plan(pp=2)")
        # Without a degree there is one stage, which the settings for each stage must fit.
        plan = plan.replace(pp=plan.pp)
        device = next(module.parameters()).device
        device = join_world(device) if plan.degrees else device
        mesh = mesh_for(plan, device)
        context = Context(plan=plan, mesh=mesh, device=device, example_inputs=self.example_inputs, options=options)
        self._require_in_place(self.parallelizer.parallelize(module, context))
        self._context = context
        return self

    def deparallelize(self) -> Self:
        """Gathers the whole model on every rank, in place. Does nothing to a model that is whole.

        The built-in splits gather every weight as it is now, into the same `Parameter` objects. If one stage changed
        its copy of a shared weight, that copy wins. If copies were changed in different ways, it refuses, and the model
        stays split.
        """
        if self._context is not None:
            self._require_in_place(self.parallelizer.deparallelize(cast(nn.Module, self), self._context))
            del self._context
        return self

    def trainer(self, training: Training | Mapping[str, Any] | None = None, **settings: Any) -> Trainer:
        """A `Trainer` for the model as it is now, split or whole. `settings` are its `precision` and `loss`."""
        own = getattr(self.parallelizer, "trainer", None) if self._context else None
        trainer: Trainer = (own or Trainer)(cast(nn.Module, self), self._context, training=training, **settings)
        return trainer

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        """Saves a checkpoint of the plain class. While the model is split, every rank must call it."""
        if self.is_parallelized:
            return self.trainer().save_pretrained(save_directory, **kwargs)
        with self._as_plain() as plain:
            return plain.save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def _plain_class(cls) -> Any:
        return next(
            base for base in cls.__mro__ if issubclass(base, nn.Module) and not issubclass(base, PipelinedModel)
        )

    @classmethod
    def _adopt(cls, model: Any, plan: Plan) -> Self:
        # Re-running a constructor would lose what was changed since: ties, hooks, resized or frozen layers.
        model.__class__ = cls
        model.plan = plan
        return cast(Self, model)

    @contextlib.contextmanager
    def _as_plain(self) -> Iterator[Any]:
        own = type(self)
        self.__class__ = own._plain_class()
        try:
            yield self
        finally:
            self.__class__ = own

    def _require_in_place(self, returned: nn.Module) -> None:
        if cast(object, returned) is not self:
            raise TypeError(f"the parallelizer of {type(self).__name__} must change the model in place and return it")
