"""Visual features: the regions and boxes that a detector would hand to a vision-and-language model."""

import torch

from shardparity.inputs.batch import IGNORED, Arguments, Request, ragged_mask

REGIONS = 6


def region_features(request: Request) -> Arguments:
    rows = request.rows
    features = request.normal("regions", rows, REGIONS, request.setting("visual_feat_dim", "visual_embedding_dim"))
    return {
        "visual_feats": features,
        "visual_embeds": features,
        "visual_pos": request.normal("boxes", rows, REGIONS, request.setting("visual_pos_dim", default=4)).sigmoid(),
        "visual_attention_mask": ragged_mask(rows, REGIONS),
        "visual_token_type_ids": torch.ones(rows, REGIONS, dtype=torch.long),
    }


def region_labels(request: Request, inputs: Arguments, token_labels: torch.Tensor) -> Arguments:
    rows, mask = request.rows, inputs["visual_attention_mask"]
    if "visual_embeds" in inputs:
        # Here the regions follow the tokens in one sequence, and the labels must span both.
        return {"labels": torch.cat([token_labels, torch.full_like(mask, IGNORED)], dim=1)}
    confidence = mask.float()

    def classes(field: str, *shape: int) -> torch.Tensor:
        return request.integers(field, 0, request.setting(field), *shape)

    objects = {
        "obj": (classes("num_object_labels", rows, REGIONS), confidence),
        "attr": (classes("num_attr_labels", rows, REGIONS), confidence),
        "feat": (request.normal("region targets", *inputs["visual_feats"].shape), confidence),
    }
    return {"obj_labels": objects, "ans": classes("num_qa_labels", rows)}
