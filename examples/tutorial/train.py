"""Trains a small language model with DDP. It has a common fault, which docs/tutorial.md finds and fixes."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, WIDTH, PAD = 50, 32, 0


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embed(tokens)
        logits: Tensor = self.head(states + self.mlp(states))
        return logits


def make_texts() -> list[Tensor]:
    """Each text counts upwards from a random token. Like real texts, they differ in length."""
    starts, lengths = torch.randint(VOCABULARY, (64,)), torch.randint(3, 40, (64,))
    return [
        1 + (start + torch.arange(length)) % (VOCABULARY - 1) for start, length in zip(starts, lengths, strict=True)
    ]


def collate(texts: list[Tensor]) -> tuple[Tensor, Tensor]:
    tokens = pad_sequence([text[:-1] for text in texts], batch_first=True, padding_value=PAD)
    labels = pad_sequence([text[1:] for text in texts], batch_first=True, padding_value=-100)
    return tokens, labels


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    texts: Any = make_texts()
    sampler = DistributedSampler[int](texts)
    loader = DataLoader(texts, batch_size=4, sampler=sampler, collate_fn=collate)
    model = DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for tokens, labels in loader:
            logits = model(tokens)
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
