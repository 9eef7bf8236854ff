"""What one rank did. A `gap` says why something could not be followed, and becomes the reason for a skip."""

from dataclasses import dataclass, field
from typing import Any

import torch

from .pieces import Piece, has_changed
from .terms import Term

Pieces = dict[str, Piece]


@dataclass
class Precision:
    device: str
    autocast: torch.dtype | None = None
    cast: torch.dtype | None = None
    """What a wrapper casts the weights to."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    """All that were computed or reduced in."""
    matmul: str = "highest"
    cudnn_tf32: bool = True

    @property
    def coarsest(self) -> torch.dtype:
        used = {*self.dtypes, self.autocast, self.cast} - {None}
        return max((each for each in used if each), key=lambda each: torch.finfo(each).eps, default=torch.float32)


@dataclass
class Generators:
    torch_cpu: torch.Tensor
    torch_device: torch.Tensor | None
    python: Any
    numpy: Any


@dataclass
class Draw:
    """One dropout, on a rank that may hold a part of the activation."""

    generators: Generators
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    """The last that a DataLoader gave, if its dataset is a stream."""

    number: int
    workers: int
    digests: tuple[str, ...]
    """Of each of its tensors."""


@dataclass
class Call:
    """Of an outermost module that has weights to train."""

    module: str
    version: int
    """Of the weights: how many updates came before."""
    precision: Precision
    generators: Generators
    inputs: str
    samples: list[str]
    """A digest of each row. Empty if the inputs are activations."""
    rows: int
    pickled: bytes = b""
    """The module without its splits, and its arguments."""
    tensors: list[Piece] = field(default_factory=list)
    """Those of the pickle that are no weights."""
    trained: set[str] = field(default_factory=set)
    outputs: dict[int, Piece] = field(default_factory=dict)
    output_names: dict[int, str] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)
    has_drawn: bool = False
    has_changed_weights: bool = False
    """Since an earlier call of the same step."""
    batch: Batch | None = None
    is_compiled: bool = False
    activation_bytes: int = 0
    gap: str = ""


@dataclass
class Backward:
    cotangents: dict[int, dict[int, Piece]] = field(default_factory=dict)
    """What the script sent back, by call and output."""
    direct: Pieces = field(default_factory=dict)
    """The gradients of weights that the script uses outside every call, as in a penalty."""
    terms: list[Term] = field(default_factory=list)
    scale: float = 1.0
    """Of the loss, against underflow."""
    compares_samples: bool = False
    drops_gathered: bool = False
    """The script gathers from the other ranks for this loss, and sends no gradient back to them."""
    gap: str = ""


@dataclass
class Clip:
    threshold: float
    order: float | None
    """Of the norm. None where each element is clipped alone."""
    before: Pieces
    after: Pieces = field(default_factory=dict)
    norm: float | None = None
    """That the script used."""
    scale: float = 1.0

    @property
    def has_cut(self) -> bool:
        return any(has_changed(self.before[name], piece) for name, piece in self.after.items())


@dataclass
class Update:
    """One step of one optimizer. Gradients are without the loss scale."""

    number: int = 0
    version: int = 0
    passes: list[int] = field(default_factory=list)
    erased: list[int] = field(default_factory=list)
    """The passes after which the gradients were zeroed."""
    was_zeroed: bool = True
    left: Pieces = field(default_factory=dict)
    """The gradients as the last backward pass left them."""
    raw: Pieces = field(default_factory=dict)
    """Before clipping."""
    used: Pieces = field(default_factory=dict)
    clips: list[Clip] = field(default_factory=list)
    early_clips: list[Clip] = field(default_factory=list)
    """Between backward passes."""
    has_changed_since_clip: bool = False
    before: Pieces = field(default_factory=dict)
    after: Pieces = field(default_factory=dict)
    settled: Pieces = field(default_factory=dict)
    """The model's weights afterwards, where `after` has the optimizer's."""
    with_gradient: set[str] = field(default_factory=set)
    """Of all the weights, and not only this optimizer's."""
    optimizer: str = ""
    pickled: bytes = b""
    """The optimizer's class and plain attributes."""
    is_elementwise: bool = False
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Before the first step alone."""
    scheduler_steps: int | None = None
    gap: str = ""


@dataclass
class Loader:
    length: int
    fingerprint: str
    """Of the dataset, from a few of its samples."""
    source: str
    """The same of the dataset that it is a Subset of, or else its own."""
    drawn: list[int]
    """The first epoch's indices into the source."""
    samplers: list[str]
    epochs: list[list[int]]
    is_whole: bool
    """Whether the last epoch's indices are all there."""
    batch: int
    shuffles: bool
    replaces: bool
    was_told_the_epoch: bool
    is_read_once: bool
    """Whether the script's only loop is the one over this loader."""


@dataclass
class Record:
    rank: int = 0
    size: int = 1
    together: set[int] = field(default_factory=set)
    """The ranks with which this one computes each sample."""
    model: str = ""
    wrappers: list[str] = field(default_factory=list)
    remarks: set[str] = field(default_factory=set)
    start: Pieces = field(default_factory=dict)
    frozen: dict[int, Pieces] = field(default_factory=dict)
    """By version, as `weights` are."""
    loose: set[str] = field(default_factory=set)
    """The weights that belong to no module."""
    weights: dict[int, Pieces] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    passes: list[Backward] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    loaders: list[Loader] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    communicates: bool = False
    """Whether the model's own code runs collectives."""
    no_replay: str = ""


# The remarks that a rank may make.
BYPASSED, UNSYNCED, COMM_HOOK, BATCH_NORM, FSDP_ASKED = "bypassed", "unsynced", "comm hook", "batch norm", "fsdp asked"
