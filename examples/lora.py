"""A peft model under tensor parallelism. It gets its base model's inputs, `generate`, and a check of the saved adapter.

shardparity check lora:build --tp 2 --parallelizer lora:split
"""

from peft import LoraConfig, get_peft_model
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from shardparity import assert_parity


def build():
    config = LlamaConfig(
        vocab_size=101, hidden_size=32, intermediate_size=56, num_hidden_layers=2, num_attention_heads=4
    )
    adapter = LoraConfig(r=6, target_modules=["up_proj", "down_proj"], task_type="CAUSAL_LM")
    return get_peft_model(LlamaForCausalLM(config), adapter)


def split(model, mesh):
    for layer in model.get_base_model().model.layers:
        columns = ["gate_proj", "up_proj.base_layer", "up_proj.lora_B.default"]
        rows = ["down_proj.base_layer", "down_proj.lora_A.default"]
        plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
        parallelize_module(layer.mlp, mesh["tp"], plan)
    return model


if __name__ == "__main__":
    assert_parity(build, split, {"tp": 2}, checks="generate,checkpoint", skip_calls="varied")
