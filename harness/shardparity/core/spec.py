"""A model under test, described without building it."""

from dataclasses import dataclass, field
from enum import StrEnum


class Source(StrEnum):
    TINY = "tiny"
    HUB = "hub"
    FOLDER = "folder"
    FUNCTION = "function"


class Task(StrEnum):
    """What a class is for. A class that serves several tasks is tested on the first one listed here."""

    SPEECH_SEQ2SEQ = "speech-seq2seq"
    SEQ2SEQ_LM = "seq2seq-lm"
    CAUSAL_LM = "causal-lm"
    MASKED_LM = "masked-lm"
    SEQUENCE_CLASSIFICATION = "sequence-classification"
    TOKEN_CLASSIFICATION = "token-classification"
    QUESTION_ANSWERING = "question-answering"
    MULTIPLE_CHOICE = "multiple-choice"
    NEXT_SENTENCE = "next-sentence"
    IMAGE_CLASSIFICATION = "image-classification"
    AUDIO_CLASSIFICATION = "audio-classification"
    CTC = "ctc"
    PRETRAINING = "pretraining"
    BASE = "base"

    @property
    def decodes(self) -> bool:
        return self in (Task.CAUSAL_LM, Task.SEQ2SEQ_LM, Task.SPEECH_SEQ2SEQ)


@dataclass(frozen=True)
class ModelSpec:
    class_name: str
    model_type: str
    task: Task
    source: Source = Source.TINY
    location: str = ""
    """The hub id, the folder, `module:function` or the user's name for it. A tiny model has none."""
    factory: bytes | None = field(default=None, repr=False)
    """The pickled function that builds it, where `location` is only a name for that."""

    @property
    def is_checkpoint(self) -> bool:
        return self.source in (Source.HUB, Source.FOLDER)

    def __str__(self) -> str:
        return f"{self.class_name}@{self.location}" if self.location else self.class_name


@dataclass(frozen=True)
class Reading:
    """What a MODEL argument was taken to mean."""

    description: str
    specs: tuple[ModelSpec, ...]
