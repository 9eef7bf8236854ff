"""Writes a tiny Llama and some text into the current folder, under the names that the audited scripts load."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM-360M", 400


def write(name: str, text: str) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def write_rows(name: str, rows: list[dict[str, str]]) -> None:
    write(name, "".join(json.dumps(row) + "\n" for row in rows))


def write_model(lines: list[str]) -> None:
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(lines, VOCABULARY, special_tokens=["<pad>", "<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>", eos_token="<end>").save_pretrained(MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1, **sizes)).save_pretrained(MODEL)


def main() -> None:
    text = "\n".join(topics.values())
    lines = list(dict.fromkeys(line.strip() for line in text.splitlines() if len(line.split()) > 3))
    write_model(lines)
    # Lightning's examples keep 4,000 blocks back, which is more than the text has.
    write("data/wikitext-2.txt", text * 3)
    texts = [{"text": line} for line in lines[:600]]
    write_rows("texts/train.jsonl", texts)
    for split in ("train", "validation"):
        write_rows(f"Salesforce/wikitext/{split}.jsonl", texts)
    write("Salesforce/wikitext/README.md", "---\nconfigs:\n- config_name: wikitext-2-v1\n  data_dir: .\n---\n")
    pairs = [{"prompt": lines[i], "chosen": f" {lines[i + 1]}", "rejected": f" {lines[-i]}"} for i in range(200)]
    write_rows("pairs/train.jsonl", pairs)


if __name__ == "__main__":
    main()
