"""Training mode without its randomness, which no two splits draw alike."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PretrainedConfig

_RATE = re.compile(r"drop|jitter|^mask_(time|feature)_prob$")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def without_dropout(model: nn.Module) -> nn.Module:
    """In place. Also without LayerDrop, stochastic depth, router jitter and SpecAugment."""
    for owner, name in _rates(model):
        vars(owner)[name] = 0.0
    return model


def _rates(model: nn.Module) -> Iterator[tuple[Any, str]]:
    configs = [
        config for module in model.modules() if isinstance(config := vars(module).get("config"), PretrainedConfig)
    ]
    for owner in (*model.modules(), *configs):
        for name, value in list(vars(owner).items()):
            if type(value) is float and (_RATE.search(name) or (name == "p" and isinstance(owner, _DROPOUTS))):
                yield owner, name
