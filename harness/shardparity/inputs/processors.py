"""Inputs for a real checkpoint, through its own tokenizer, image processor or feature extractor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from shardparity.cases.spec import ModelSpec, Task
from shardparity.config.samples import Samples
from shardparity.inputs import samples, text
from shardparity.inputs.batch import Arguments, Request
from shardparity.system.errors import UsageError, one_line

MAX_TOKENS = 128
_PAIRED = {
    Task.SEQUENCE_CLASSIFICATION,
    Task.QUESTION_ANSWERING,
    Task.MULTIPLE_CHOICE,
    Task.NEXT_SENTENCE,
    Task.MASKED_LM,
    Task.PRETRAINING,
}
# By model, since loading one takes longer than a batch's arithmetic.
_TOKENIZERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@dataclass
class Processors:
    """Each method returns None where the checkpoint lacks the processor, and the caller then makes the input."""

    request: Request
    spec: ModelSpec
    samples: Samples
    notes: list[str] = field(default_factory=list)

    def source_tokens(self) -> Arguments | None:
        request = self.request
        choices = text.CHOICES if request.task is Task.MULTIPLE_CHOICE else 1
        if self._tokenizer is None:
            return None
        lines = samples.texts(self.samples, self._used + request.rows * choices + 1)[self._used :]
        firsts = [lines[index // choices] for index in range(request.rows * choices)]
        encoded = self._encode(text=firsts, text_pair=lines[1:] if request.task in _PAIRED else None)
        if encoded is None:
            return None
        tokens = {"input_ids": self._padded(encoded["input_ids"], text.pad_id(request), left=True)}
        tokens["attention_mask"] = self._padded([[1] * len(row) for row in encoded["input_ids"]], 0, left=True)
        if "token_type_ids" in encoded:
            tokens["token_type_ids"] = self._padded(encoded["token_type_ids"], 0, left=True)
        return tokens

    def target_tokens(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self._tokenizer is None:
            return None
        encoded = self._encode(
            text_target=samples.texts(self.samples, self._used + self.request.rows + 2)[self._used + 2 :]
        )
        if encoded is None:
            return None
        rows = encoded["input_ids"]
        return self._padded(rows, text.pad_id(self.request)), self._padded([[1] * len(row) for row in rows], 0)

    def pixels(self) -> Arguments | None:
        processor = self._load("image processor", "image", transformers.AutoImageProcessor.from_pretrained)
        if processor is None:
            return None
        images = samples.images(self.samples, self._used + self.request.rows, self.request.seed)[self._used :]
        return dict(processor(images=images, return_tensors="pt"))

    def sound(self) -> Arguments | None:
        extractor = self._load("feature extractor", "audio", transformers.AutoFeatureExtractor.from_pretrained)
        if extractor is None:
            return None
        rate = extractor.sampling_rate
        clips = samples.clips(self.samples, self._used + self.request.rows, rate, self.request.seed)[self._used :]
        # An extractor with a fixed window pads to it by default, and its model takes nothing shorter.
        padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
        return dict(extractor(clips, sampling_rate=rate, return_tensors="pt", **padding))

    @property
    def _used(self) -> int:
        """How many samples the earlier batches of a stream took."""
        return self.request.number * self.request.rows

    @cached_property
    def _tokenizer(self) -> Any:
        def load(location: str, **options: Any) -> Any:
            if (tokenizer := _TOKENIZERS.get(self.request.model)) is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(location, **options)
                # Without its files, transformers builds a tokenizer that knows only the special tokens.
                if len(tokenizer) <= len(tokenizer.all_special_tokens) + 2:
                    raise FileNotFoundError("no vocabulary file")
            return _TOKENIZERS.setdefault(self.request.model, tokenizer)

        return self._load("tokenizer", "text", load)

    def _encode(self, **texts: Any) -> Any:
        positions = self.request.setting("max_position_embeddings", "max_target_positions", default=-1)
        limit = min(MAX_TOKENS, positions - 2) if positions > 2 else MAX_TOKENS
        return self._attempt("tokenizer", "text", lambda: self._tokenizer(**texts, truncation=True, max_length=limit))

    def _load(self, part: str, kind: str, load: Callable[..., Any]) -> Any:
        return self._attempt(part, kind, lambda: load(self.spec.location, trust_remote_code=self.spec.runs_remote_code))

    def _attempt(self, part: str, kind: str, use: Callable[[], Any]) -> Any:
        try:
            return use()
        except Exception as error:
            cause = f"{self.spec.location} has no usable {part}"
            if getattr(self.samples, kind):
                raise UsageError(
                    f"{cause} ({one_line(error)}); save one beside the weights, or remove samples.{kind}"
                ) from None
            self.notes.append(f"{cause} ({type(error).__name__}), so its {kind} inputs are made up from the config")
            return None

    @staticmethod
    def _padded(rows: list[list[int]], value: int, left: bool = False) -> torch.Tensor:
        """Pads on the right, or with `left` every second short row on the left."""
        padded = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, value)
        short = [index for index, row in enumerate(rows) if len(row) < padded.shape[1]]
        for index in short[1::2] if left else ():
            padded[index] = padded[index].roll(padded.shape[1] - len(rows[index]), dims=0)
        return padded
