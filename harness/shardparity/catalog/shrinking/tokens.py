"""Brings special ids inside the small vocabulary. Equal ones stay equal, in every sub-config."""

from collections.abc import Iterable

from shardparity.catalog.shrinking.rules import Fields, is_integers, is_kind

_HIGHEST_KEPT = 100
_NEEDED = ("pad_token_id", "image_token_id", "image_token_index", "video_token_index", "audio_token_id")
_SPARE = range(6, _HIGHEST_KEPT)


class TokenIds:
    def __init__(self, configs: Iterable[Fields]) -> None:
        taken = [value for fields in configs for name, value in fields.items() if is_kind(name, "token_ids")]
        self._spare = (number for number in _SPARE if number not in taken)
        self._moved: dict[int | str, int] = {}

    def changes(self, fields: Fields, is_encoder_decoder: bool) -> Fields:
        """Adds the ids that inputs need, too."""
        ids = {name: value for name, value in fields.items() if is_kind(name, "token_ids")}
        changes: Fields = {}
        for name, value in ids.items():
            if is_integers(value) and name.endswith("s"):
                changes[name] = [self._move(each) for each in value]
            elif type(first := value[0] if is_integers(value) else value) is int and first > _HIGHEST_KEPT:
                changes[name] = self._move(first)
        changes |= {name: self._move(name.partition("_")[0]) for name in _NEEDED if name in ids and ids[name] is None}
        if is_encoder_decoder and "pad_token_id" in ids and ids.get("decoder_start_token_id") is None:
            changes["decoder_start_token_id"] = changes.get("pad_token_id", ids["pad_token_id"])
        return changes

    def _move(self, token: int | str) -> int:
        if isinstance(token, int) and token <= _HIGHEST_KEPT:
            return token
        if token not in self._moved:
            self._moved[token] = next(self._spare)
        return self._moved[token]
