"""Labels for each task. Rows get unequal numbers of them, which shows a loss that is averaged wrongly."""

import torch

from shardparity.cases.spec import Task
from shardparity.config.recipe import Drawn
from shardparity.inputs import audio, others, placeholders, regions, text
from shardparity.inputs.batch import IGNORED, Arguments, Request, ragged_mask

_PAIR_LABELS = ("next_sentence_label", "sentence_order_label", "matched_label", "sentence_image_labels", "itm_labels")


def make_labels(request: Request, inputs: Arguments, targets: torch.Tensor | None) -> Arguments:
    """`targets` are the tokens that a decoder or a CTC head should produce, with IGNORED for padding."""
    rows = request.rows
    match request.task:
        case _ if request.recipe.labels:
            return {"labels": _described(request, request.recipe.labels, inputs)}
        case task if task.decodes and targets is not None:
            return {"labels": targets}
        case Task.CTC:
            return {"labels": _spelled(request)}
        case task if task.decodes:
            ids = inputs["input_ids"]
            return {"labels": ids.masked_fill(~_predictable(inputs) | _is_image_code(request, ids), IGNORED)}
        case Task.MASKED_LM | Task.PRETRAINING:
            return _pretraining(request, inputs)
        case Task.TOKEN_CLASSIFICATION:
            tags = request.integers("tags", 0, request.config.num_labels, *inputs["input_ids"].shape)
            return {"labels": tags.masked_fill(inputs["attention_mask"] == 0, IGNORED)}
        case Task.QUESTION_ANSWERING | Task.DOCUMENT_QUESTION_ANSWERING if request.takes("start_positions"):
            return _answer_spans(inputs)
        case Task.QUESTION_ANSWERING:
            return {"labels": _classes(rows, request.setting("num_qa_labels", "num_labels"))}
        case Task.MULTIPLE_CHOICE:
            return {"labels": _classes(rows, text.CHOICES)}
        case Task.NEXT_SENTENCE:
            return {"labels": _classes(rows, 2)}
        case (
            Task.SEQUENCE_CLASSIFICATION
            | Task.IMAGE_CLASSIFICATION
            | Task.AUDIO_CLASSIFICATION
            | Task.VIDEO_CLASSIFICATION
        ):
            return {"labels": _row_labels(request)}
        case Task.SEMANTIC_SEGMENTATION:
            height_and_width = inputs["pixel_values"].shape[-2:]
            return {"labels": request.integers("regions", 0, request.config.num_labels, rows, *height_and_width)}
        case Task.TIME_SERIES_CLASSIFICATION:
            return {"target_values": _classes(rows, request.setting("num_targets"))}
        case _ if "audio_input_ids" in inputs:
            codes = inputs["audio_input_ids"]
            return {"audio_labels": codes.masked_fill(ragged_mask(*codes.shape[:2])[..., None] == 0, IGNORED)}
        case _ if "input_values_cutoffs" in inputs:
            # The model puts the sound's own codes where the labels have its placeholders.
            ids = inputs["input_ids"]
            return {"labels": ids.masked_fill(ids != placeholders.placeholder(request, "audio"), IGNORED)}
        case _:
            return {"return_loss": True}


def _predictable(inputs: Arguments) -> torch.Tensor:
    """A row's first token after left padding would be predicted from a padded position."""
    real: torch.Tensor = inputs["attention_mask"].bool()
    return real & real.roll(1, dims=1)


def _is_image_code(request: Request, ids: torch.Tensor) -> torch.Tensor:
    """A model may bar these from its logits, so that their loss would be infinite."""
    names = request.setting("vocabulary_map", default={})
    return torch.isin(ids, ids.new_tensor([token for name, token in names.items() if name.startswith("IMGIMG")]))


def _described(request: Request, drawn: Drawn, inputs: Arguments) -> torch.Tensor:
    """Padding is ignored along the axis that is as long as the text."""
    labels = others.draw(request, "labels", drawn)
    mask = inputs.get("decoder_attention_mask", _predictable(inputs) if "attention_mask" in inputs else None)
    if mask is None or labels.is_floating_point() or mask.shape[1] not in labels.shape[1:]:
        return labels
    axis = labels.shape.index(mask.shape[1], 1)
    shape = [size if index in (0, axis) else 1 for index, size in enumerate(labels.shape)]
    return labels.masked_fill(mask.view(shape) == 0, IGNORED)


def _classes(rows: int, count: int) -> torch.Tensor:
    return (torch.arange(rows) + 1) % count


def _row_labels(request: Request) -> torch.Tensor:
    rows, count = request.rows, request.config.num_labels
    kind = request.setting("problem_type", default="regression" if count == 1 else None)
    if kind == "regression":
        return request.normal("scores", rows, count)
    if kind == "multi_label_classification":
        return request.integers("tags", 0, 2, rows, count).float()
    return _classes(rows, count)


def _pretraining(request: Request, inputs: Arguments) -> Arguments:
    if "input_values" in inputs:
        return audio.masked_frames(request, inputs)
    if "input_ids" not in inputs:
        return {}
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    if request.recipe.binary_labels:
        return {"labels": request.integers("replaced", 0, 2, *ids.shape)}
    labels = dict.fromkeys(("labels", "mlm_labels"), _some_of(ids, mask)) | dict.fromkeys(
        _PAIR_LABELS, _classes(request.rows, 2)
    )
    if "entity_ids" in inputs:
        labels["entity_labels"] = _some_of(inputs["entity_ids"], inputs["entity_attention_mask"])
    if "visual_attention_mask" in inputs:
        labels |= regions.region_labels(request, inputs, labels["labels"])
    return labels


def _some_of(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Every real token of the first row, every second of the next, and so on."""
    every = torch.arange(len(ids))[:, None] % 4 + 1
    return ids.masked_fill((mask == 0) | ((mask.cumsum(1) - 1) % every != 0), IGNORED)


def _answer_spans(inputs: Arguments) -> Arguments:
    # An encoder-decoder model answers over the decoder's tokens.
    mask = inputs["decoder_attention_mask" if "decoder_attention_mask" in inputs else "attention_mask"]
    last = mask.cumsum(1).argmax(1)
    starts = torch.maximum(last - torch.arange(len(mask)) % 3, mask.argmax(1))
    if len(mask) > 1:
        # An answer outside the text is ignored by the loss, so one row counts for nothing.
        starts[-1] = last[-1] = mask.shape[1] + 1
    return {"start_positions": starts, "end_positions": last}


def _spelled(request: Request) -> torch.Tensor:
    """Short enough for the shortest clip, and free of the blank."""
    blank, length = text.pad_id(request), 5
    letters = request.integers("letters", 0, request.config.vocab_size - 1, request.rows, length)
    return (letters + (letters >= blank)).masked_fill(ragged_mask(request.rows, length) == 0, IGNORED)
