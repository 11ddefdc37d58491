"""Made-up models and rows, for the time and the memory of sizes that cannot be had. Neither depends on the values."""

import csv
import json
import random
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks import llama_cpp
from benchmarks.materials import chat
from benchmarks.runner import ROOT, SMALL, Result
from hf_quzo import load_tokenizer

TICKETS = ROOT / "examples/data/tickets.csv"
LLAMA_2_7B = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
ANSWER_SHARE = 8  # an answer is an eighth of its row


def write_random_model(folder: str, shape: dict[str, int], kind: str = "Q4_K_M") -> Result:
    """`model.gguf`, whose blocks are copies of two that llama.cpp has quantized, and `shape/` with no weights."""
    tokenizer = _first_tokens(shape["vocab_size"])
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    LlamaConfig(**shape, **ends).save_pretrained(Path(folder, "shape"))
    tokenizer.save_pretrained(Path(folder, "shape"))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**shape | {"num_hidden_layers": 2}, **ends), dtype="bfloat16")
    with TemporaryDirectory(dir=folder) as scratch:
        short = Path(scratch, "short.gguf")
        llama_cpp.write_gguf(model, tokenizer, kind, short)
        _repeat_blocks(short, Path(folder, "model.gguf"), shape["num_hidden_layers"])
    return {}


def _first_tokens(count: int) -> Any:
    """A real tokenizer, cut down to its commonest tokens."""
    whole = load_tokenizer(SMALL)
    parts = json.loads(whole.backend_tokenizer.to_str())
    vocabulary = {token: index for token, index in parts["model"]["vocab"].items() if index < count}
    merges = [pair for pair in parts["model"]["merges"] if vocabulary.keys() >= {*pair, "".join(pair)}]
    parts["model"] |= {"vocab": vocabulary, "merges": merges}
    core = Tokenizer.from_str(json.dumps(parts))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=whole.bos_token, eos_token=whole.eos_token)


def has_more_bits(block: int, blocks: int) -> bool:
    """A K_M mix spends them on the lowest and the highest eighth, and on every third block between."""
    return block < blocks // 8 or block >= 7 * blocks // 8 or (block - blocks // 8) % 3 == 2


def _repeat_blocks(source: Path, path: Path, blocks: int) -> None:
    """Of two blocks, the second has more bits."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = blocks if name == "llama.block_count" else field.contents()
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        names = [tensor.name]
        if tensor.name.startswith("blk."):
            _, index, part = tensor.name.split(".", 2)
            names = [f"blk.{block}.{part}" for block in range(blocks) if has_more_bits(block, blocks) == int(index)]
        for name in names:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_long_rows(path: str, model: str, count: int, tokens: int, as_chats: bool = False) -> Result:
    """Prompts with answers, of words that are one token each, in an order that no two rows share."""
    tokenizer = load_tokenizer(model)
    words = sorted({word for row in _tickets() for word in row["message"].split() if word.isalpha()})
    words = [word for word in words if len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1]
    draw = random.Random(count)
    rows = []
    for _ in range(count):
        answer = " ".join(draw.choices(words, k=tokens // ANSWER_SHARE))
        prompt = " ".join(draw.choices(words, k=tokens - tokens // ANSWER_SHARE))
        rows.append({"messages": chat(prompt, answer)} if as_chats else {"prompt": prompt, "completion": answer})
    _write_lines(Path(path), rows)
    return {}


def write_many_chats(path: str, count: int) -> Result:
    rows = []
    for number, ticket in zip(range(count), cycle(_tickets())):
        turns = (f"{ticket['message']} Order {number}.", f"I have passed that on to {ticket['team']}.")
        rows.append({"messages": chat(*turns, "Thank you.", "You are welcome.")})
    _write_lines(Path(path), rows)
    return {}


def _tickets() -> list[dict[str, str]]:
    return list(csv.DictReader(TICKETS.read_text(encoding="utf-8").splitlines()))


def _write_lines(path: Path, rows: list[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
