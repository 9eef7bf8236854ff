"""What the reference process and the ranks send each other."""

from dataclasses import dataclass

import torch

from shardparity.compare.observation import Observation
from shardparity.evidence.activations import Products
from shardparity.evidence.replicas import Gradients
from shardparity.evidence.slices import Read
from shardparity.evidence.weights import Holding
from shardparity.inputs.batch import Batch
from shardparity.inputs.calls import Call
from shardparity.results.result import Cost, Unreached
from shardparity.subjects.choices import Choices


@dataclass
class RankInputs:
    batch: Batch
    stream: list[Batch]
    calls: list[Call]
    impossible: dict[str, str]
    choices: dict[int, Choices]
    draws: dict[int, bool]
    loaded_weights: dict[str, torch.Tensor]
    """Those that a plain load changes, to replace those of the model as it is built."""


@dataclass
class RankReport:
    observation: Observation
    holdings: list[Holding]
    reads: set[Read]
    gradients: Gradients
    notes: list[str]
    cost: Cost
    shares_a_device: bool
    products: Products
    hint: str | None
    unreached: Unreached | None
