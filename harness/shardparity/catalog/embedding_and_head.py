"""A model's two ends: the embeddings that its input enters by, and the projections that its scores leave by."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from shardparity.config.plan import End
from shardparity.system.files import read_fixture

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# For the models whose getters do not give them all.
_TABLE_NAMES = ("embed_tokens", "token_embedding", "word_embeddings")
_HEAD_NAMES = ("lm_head", "output_projection")


class Slot(NamedTuple):
    """Where a module keeps a weight. What is there changes as the model is split."""

    module: nn.Module
    name: str

    @classmethod
    def at(cls, root: nn.Module, path: str) -> "Slot":
        owner, _, name = path.rpartition(".")
        return cls(root.get_submodule(owner), name)

    @property
    def weight(self) -> Any:
        return self.module._parameters.get(self.name)


@dataclass(eq=False)
class EndLayer:
    """A layer whose weights have one row for each token, class or output channel."""

    path: str
    module: nn.Module
    end: End
    axes: dict[Slot, int]
    """Each weight's axis along the rows. The matrix comes first."""
    is_table: bool = False
    """It looks rows up. Any other multiplies by them, and gives one output for each."""
    is_vocabulary: bool = False
    output_axis: int = -1
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        slot, axis = next(iter(self.axes.items()))
        self.rows = slot.weight.shape[axis]

    @property
    def matrix(self) -> torch.Tensor:
        weight: torch.Tensor = next(iter(self.axes)).weight
        return weight

    @property
    def is_plain(self) -> bool:
        """It has no weights but those along the rows."""
        return all(slot.module is self.module for slot in self.axes)


@dataclass
class Ends:
    layers: list[EndLayer]
    whole: dict[str, str]
    """The ends that cannot be cut into rows, and why."""

    def of(self, end: End) -> list[EndLayer]:
        return [layer for layer in self.layers if layer.end == end]


def find_ends(model: nn.Module) -> Ends:
    """Without a vocabulary, the ends are the first convolution or linear layer, and the last linear layer of a head."""
    paths = {module: path for path, module in model.named_modules()}
    tables = _tables(model)
    layers = [
        EndLayer(paths[table], table, "embedding", {Slot(table, "weight"): 0}, is_table=True, is_vocabulary=True)
        for table in tables
    ] or _stem(model, paths)
    layers += _vocabulary_heads(model, tables, paths) or _task_head(model, paths, layers)

    whole = {layer.path: reason for layer in layers if (reason := _reason_to_stay_whole(layer))}
    # A weight is cut for all of its users or for none.
    cut = {slot for layer in layers if layer.path not in whole for slot in layer.axes}
    others = {
        id(weight): path
        for module, path in paths.items()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1 and Slot(module, name) not in cut
    }
    tied = (layer for layer in layers if id(layer.matrix) in others)
    whole = {layer.path: f"its weight is tied to that of {others[id(layer.matrix)]}" for layer in tied} | whole
    return Ends([layer for layer in layers if layer.path not in whole], whole)


def _tables(model: nn.Module) -> list[nn.Module]:
    every: list[Any] = [module for module in model.modules() if hasattr(module, "padding_idx") and _matrix_of(module)]
    if any(isinstance(module, PreTrainedModel) for module in model.modules()):
        named = _asked(model, "get_input_embeddings")
    else:
        named = sorted(every, key=lambda table: len(table.weight))[-1:]
    named += _called(model, _TABLE_NAMES)
    tied = [module for module in model.modules() if isinstance(module, nn.Linear)]
    wanted = {_matrix_of(module) for module in (*named, *tied)}
    return [table for table in every if _matrix_of(table) in wanted]


def _vocabulary_heads(model: nn.Module, tables: list[Any], paths: dict[nn.Module, str]) -> list[EndLayer]:
    heads, covered = [], set[nn.Module]()
    for module, path in paths.items():
        declared = _declared(module)
        if tables and "weights" in declared:
            axes = {Slot(tables[0], "weight"): 0} if declared.get("reads_table") else {}
            axes |= {Slot.at(module, name): axis for name, axis in declared["weights"].items()}
            heads.append(EndLayer(path, module, "projection", axes, is_vocabulary=True))
            covered.update(module.modules())
    named = _asked(model, "get_output_embeddings") + (_called(model, _HEAD_NAMES) if tables else [])
    matrices = {_matrix_of(table) for table in tables}
    for module, path in paths.items():
        is_free = isinstance(module, nn.Linear) and _matrix_of(module) and module not in covered
        if is_free and (module in named or _matrix_of(module) in matrices):
            heads.append(EndLayer(path, module, "projection", _row_axes(module), is_vocabulary=True))
    return heads


def _stem(model: nn.Module, paths: dict[nn.Module, str]) -> list[EndLayer]:
    for module, path in paths.items():
        if isinstance(module, (nn.Linear, *_CONVOLUTIONS)) and _matrix_of(module) and getattr(module, "groups", 1) == 1:
            axis = -1 if isinstance(module, nn.Linear) else 1
            return [EndLayer(path, module, "embedding", _row_axes(module), output_axis=axis)]
    return []


def _task_head(model: nn.Module, paths: dict[nn.Module, str], embeddings: list[EndLayer]) -> list[EndLayer]:
    base = getattr(model, "base_model", None)
    taken = {*(base.modules() if isinstance(base, nn.Module) else ()), *(layer.module for layer in embeddings)}
    linears = [module for module in paths if isinstance(module, nn.Linear) and _matrix_of(module)]
    heads = [module for module in linears if module not in taken]
    return [EndLayer(paths[head], head, "projection", _row_axes(head)) for head in heads[-1:]]


def _row_axes(module: nn.Module) -> dict[Slot, int]:
    return {slot: 0 for slot in (Slot(module, "weight"), Slot(module, "bias")) if slot.weight is not None}


def _matrix_of(module: nn.Module) -> int | None:
    """The identity of the module's own weight matrix."""
    weight = module._parameters.get("weight")
    return id(weight) if weight is not None and weight.ndim > 1 else None


def _asked(model: nn.Module, getter: str) -> list[Any]:
    answers = []
    for module in model.modules():
        try:
            answers += [getattr(module, getter)()] if isinstance(module, PreTrainedModel) else []
        except (NotImplementedError, AttributeError):
            continue
    return [answer for answer in answers if isinstance(answer, nn.Module)]


def _called(model: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    return [module for path, module in model.named_modules() if path.rpartition(".")[2] in names]


def _reason_to_stay_whole(layer: EndLayer) -> str | None:
    conditions = {"max_norm": "a lookup rewrites its rows"} | _declared(layer.module).get("whole_if", {})
    return next((reason for name, reason in conditions.items() if getattr(layer.module, name, None)), None)


def _declared(module: nn.Module) -> dict[str, Any]:
    return dict(_fixture().get(type(module).__name__, {}))


@cache
def _fixture() -> dict[str, Any]:
    return read_fixture("ends.toml")
