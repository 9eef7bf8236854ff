"""Seeds torch's generators."""

import torch


def reseed(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` notes its caller's stack for each kind of accelerator, even one that is absent."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
