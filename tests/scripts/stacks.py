"""A tiny transformers model, trained by a library: `stacks.py STACK [WORD...]`. Each word is a variation or a fault."""

import os
import sys

import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler

STACK, *WORDS = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
SEED = int(os.environ.get("SEED", 0))
DEVICE = os.environ.get("DEVICE", "cpu")
SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}


def has(word):
    return word in WORDS


def build():
    torch.manual_seed(SEED)
    if has("bert"):
        return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    sizes = SIZES | {"use_cache": False, "num_key_value_heads": 2}
    if has("mixtral"):
        config = transformers.MixtralConfig(**sizes, num_local_experts=4, output_router_logits=True)
        return transformers.MixtralForCausalLM(config)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def rows():
    ids = torch.randint(3, 101, (96, 12), generator=torch.Generator().manual_seed(SEED))
    unlabelled = [1 if has("equal-counts") else 1 + row * 5 % 9 for row in range(len(ids))]
    return [
        {"input_ids": own, "labels": own.masked_fill(torch.arange(12) < count, -100)}
        for own, count in zip(ids, unlabelled, strict=True)
    ]


def arguments(kind, **more):
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 if has("bert") else 2}
    usual |= {"max_steps": 20, "learning_rate": 1e-3, "seed": SEED, "bf16": has("autocast"), "report_to": "none"}
    usual |= {"ddp_backend": "gloo"} if "RANK" in os.environ and DEVICE == "cpu" else {}
    usual |= {"fp16": has("float16")}
    usual |= {"save_steps": 1} if has("save") else {}
    usual |= {"average_tokens_across_devices": False} if has("own-tokens") else {}
    return kind("output", use_cpu=DEVICE == "cpu", gradient_checkpointing=has("recompute"), **usual, **more)


def trainer():
    transformers.Trainer(build(), arguments(transformers.TrainingArguments), train_dataset=rows()).train()


def trl():
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(101)}, "0"))
    texts = [{"input_ids": row["input_ids"][: 4 + index * 5 % 9].tolist()} for index, row in enumerate(rows())]
    trl.SFTTrainer(
        build(),
        arguments(trl.SFTConfig),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0"),
        train_dataset=datasets.Dataset.from_list(texts),
    ).train()


def accelerate():
    from accelerate import Accelerator

    precision = "bf16" if has("autocast") else "no"
    accelerator = Accelerator(cpu=DEVICE == "cpu", gradient_accumulation_steps=2, mixed_precision=precision)
    model, data = build(), rows()
    own = DistributedSampler(data) if has("sharded-twice") else None
    optimizer, loader = torch.optim.AdamW(model.parameters(), 1e-3), DataLoader(data, 2, own is None, own)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss / (2 if has("divided-twice") else 1))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build()

        def forward(self, batch):
            return self.net(**batch).loss

        def training_step(self, batch):
            self.log("loss", loss := self(batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    lightning.Trainer(
        accelerator=DEVICE,
        devices=2 if DEVICE == "cpu" else -1,
        strategy="ddp",
        precision="bf16-mixed" if has("autocast") else "32",
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        max_epochs=1,
        logger=False,
        use_distributed_sampler=not has("same-data"),
    ).fit(Task(), DataLoader(rows(), 2))


def deepspeed():
    import deepspeed

    deepspeed.init_distributed("gloo")
    model, data = build(), rows()
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    config |= {"zero_optimization": {"stage": int(WORDS[0])}, "bf16": {"enabled": has("autocast")}}
    groups = [{"params": [each for each in model.parameters() if (each.ndim > 1) == kind]} for kind in (True, False)]
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 1e-3), config=config)
    for batch in DataLoader(data, 2, sampler=DistributedSampler(data)):
        engine.backward(engine(**batch).loss / (2 if has("divided-twice") else 1))
        engine.step()


if __name__ == "__main__":
    {each.__name__: each for each in (trainer, trl, accelerate, lightning, deepspeed)}[STACK]()
