"""The test that people usually write: a freshly initialized model, one sentence, and `allclose(atol=1e-5)`."""

import copy
from typing import Any

import torch

from shardparity.catalog.copying import move
from shardparity.core.case import Case
from shardparity.ranks.jobs.twin import take_prepared


def passes(case: Case, _: None) -> bool:
    """On each rank."""
    twin = take_prepared()
    like: Any = twin.model
    torch.manual_seed(case.settings.seed)
    config = copy.deepcopy(like.config)
    config.initializer_range = type(config)().initializer_range
    model = move(type(like)(config), twin.device).to(twin.dtype).eval()
    ids = torch.randint(5, 100, (1, 14), device=twin.device)
    with torch.no_grad():
        wanted = model(input_ids=ids, use_cache=False).logits
        return torch.allclose(twin.split(model)(input_ids=ids, use_cache=False).logits, wanted, atol=1e-5)
