"""The test that people usually write: a freshly initialized model, one sentence, and `allclose(atol=1e-5)`."""

import copy
from typing import Any

import torch

from shardparity.catalog.copying import move
from shardparity.workers import RANK
from shardparity.workers.serving import object_of


class UsualTest:
    def passes(self) -> bool:
        """On each rank."""
        twin = object_of(RANK).take_twin()
        like: Any = twin.model
        torch.manual_seed(twin.settings.seed)
        config = copy.deepcopy(like.config)
        config.initializer_range = type(config)().initializer_range
        model = move(type(like)(config), twin.device).to(twin.dtype).eval()
        ids = torch.randint(5, 100, (1, 14), device=twin.device)
        with torch.no_grad():
            wanted = model(input_ids=ids, use_cache=False).logits
            return torch.allclose(twin.split(model)(input_ids=ids, use_cache=False).logits, wanted, atol=1e-5)
