"""A model under test, described without building it."""

from dataclasses import dataclass, field
from enum import StrEnum

from shardparity.system.files import read_fixture


class Source(StrEnum):
    TINY = "tiny"
    HUB = "hub"
    FOLDER = "folder"
    FUNCTION = "function"
    SHRUNK = "shrunk"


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
    IMAGE_TEXT_TO_TEXT = "image-text-to-text"
    MULTIMODAL_LM = "multimodal-lm"
    VIDEO_CLASSIFICATION = "video-classification"
    OBJECT_DETECTION = "object-detection"
    ZERO_SHOT_OBJECT_DETECTION = "zero-shot-object-detection"
    SEMANTIC_SEGMENTATION = "semantic-segmentation"
    INSTANCE_SEGMENTATION = "instance-segmentation"
    UNIVERSAL_SEGMENTATION = "universal-segmentation"
    DEPTH_ESTIMATION = "depth-estimation"
    MASKED_IMAGE_MODELING = "masked-image-modeling"
    DOCUMENT_QUESTION_ANSWERING = "document-question-answering"
    VISUAL_QUESTION_ANSWERING = "visual-question-answering"
    TABLE_QUESTION_ANSWERING = "table-question-answering"
    AUDIO_FRAME_CLASSIFICATION = "audio-frame-classification"
    TEXT_TO_SPECTROGRAM = "text-to-spectrogram"
    TEXT_TO_WAVEFORM = "text-to-waveform"
    TIME_SERIES_PREDICTION = "time-series-prediction"
    TIME_SERIES_CLASSIFICATION = "time-series-classification"
    TIME_SERIES_REGRESSION = "time-series-regression"
    OTHER = "other"
    """That of any further auto mapping."""

    @property
    def is_core(self) -> bool:
        return list(Task).index(self) <= list(Task).index(Task.BASE)

    @property
    def decodes(self) -> bool:
        of_text = (Task.CAUSAL_LM, Task.SEQ2SEQ_LM)
        return self in (*of_text, Task.SPEECH_SEQ2SEQ, Task.IMAGE_TEXT_TO_TEXT, Task.MULTIMODAL_LM)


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
    layers: int | None = None
    """How many of a checkpoint's layers are kept."""
    runs_remote_code: bool = False
    reads_pickles: bool = False
    has_lora: bool = False
    recipes: str = field(default="", repr=False)
    """The user's own, as JSON."""

    @property
    def is_tiny(self) -> bool:
        return self.source in (Source.TINY, Source.SHRUNK)

    @property
    def is_checkpoint(self) -> bool:
        return self.source in (Source.HUB, Source.FOLDER)

    @property
    def has_a_config(self) -> bool:
        """`location` is where its config.json is."""
        return self.is_checkpoint or self.source is Source.SHRUNK

    def __str__(self) -> str:
        return f"{self.class_name}@{self.location}" if self.location else self.class_name


@dataclass(frozen=True)
class Reading:
    """What a MODEL argument was taken to mean."""

    description: str
    specs: tuple[ModelSpec, ...]


def explained(spec: ModelSpec, failure: str) -> str:
    """Why a tiny model fails unsplit, where that is known. A recipe of the user's may have met another obstacle."""
    is_as_shipped = spec.source is Source.TINY and not spec.recipes
    known = read_fixture("obstacles.toml").get(spec.class_name) if is_as_shipped else None
    return f"{known}; {failure}" if known else failure
