"""Registers a pipelined class of the user's own, with a fault that shows whether it was used."""

from transformers import BertModel

from shardparity import PipelinedModel, register_pipelined


@register_pipelined(BertModel)
class ShiftedBert(PipelinedModel, BertModel):
    def parallelize(self, shift=1.0):
        self.embeddings.LayerNorm.bias.data += shift
        return super().parallelize()
