"""A GGUF chat model is taught some material. What has it learnt, and what has it kept? llama.cpp writes the replies."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import set_seed

from benchmarks import llama_cpp, rivals
from benchmarks.materials import MATERIALS, Chat, Question, with_its_document
from benchmarks.runner import Result, Runner, clock
from benchmarks.tables import Cells
from hf_quzo import load_model, load_tokenizer, workflow
from hf_quzo.estimators import Step
from hf_quzo.modeling.log_probs import logits_at, token_log_probs
from hf_quzo.training.anchors import Anchors, anchor_rows
from hf_quzo.training.anchors import Row as TokenRow
from hf_quzo.training.config import DEFAULT_ANCHOR_WEIGHT

NEW_TOKENS = 64
FILES = ("135M Q4_K_M", "135M Q8_0", "360M Q4_K_M", "360M Q8_0", "1.7B Q4_K_M")
OURS = {"hf_quzo": {}, "no anchors": {"anchor_weight": 0}}  # options of `quzo train`
LORAS = {"LoRA": False, "LoRA with anchors": True}  # whether it is held by our anchors
LORA_FOUND = {"rate": 3e-3, "depth": 0.5, "epochs": 16}
LORA_CHOICES = {"rate": (1e-3, 3e-3, 1e-2), "depth": (0.25, 0.5, 1.0), "epochs": (6, 10, 16)}


@dataclass(frozen=True)
class Row:
    material: str
    model: str
    kind: str  # of GGUF file
    method: str


def _rows() -> dict[str, Row]:
    rows = {}
    for material, file in product(("facts", "style", "tool", "documents"), FILES):
        size, kind = file.split()
        others = ["document in the prompt", *OURS] if material == "documents" else [*OURS, *LORAS]
        for method in ["untuned", *others]:
            rows[f"{material}, {file}, {method}"] = Row(
                material, f"HuggingFaceTB/SmolLM2-{size}-Instruct", kind, method
            )
    return rows


ROWS = _rows()


def measure(runner: Runner, row: Row) -> Cells:
    base = llama_cpp.gguf_of(runner, row.model, row.kind)
    questions = MATERIALS[row.material]().questions
    if row.method in ("untuned", "document in the prompt"):
        asked = [question for question in questions if question.group == "learnt"]
        if row.method != "untuned":
            asked = list(map(with_its_document, asked))
        yield "learnt", _share(list(map(Question.passes, asked, replies_of(runner, base, asked))))
        return
    if row.method in OURS:
        folder = runner.path("assistant", f"{row.material}-{Path(base).stem}-{row.method}")
        run = runner.run(tune, base=base, material=row.material, folder=folder, **OURS[row.method])
    else:
        run = _lora_run(runner, row, _lora_settings(runner, row))
    verdicts = judge(runner, base, run["file"], questions)
    yield "learnt", _share(verdicts["learnt"])
    yield "ordinary answers kept", _share(verdicts["kept"])
    yield "near misses answered with the material", _share(verdicts["misled"])
    ordinary = [question for question in questions if question.group == "ordinary"]
    chats = [question.messages for question in ordinary]
    found = divergence(base, run["file"], chats, replies_of(runner, base, ordinary))
    yield "divergence", f"{found:.3f}"
    yield "seconds", f"{run['seconds']:.0f} ({run['steps']} steps)"


def _share(verdicts: list[bool]) -> str:
    return f"{fmean(verdicts):.0%} of {len(verdicts)}" if verdicts else "none to judge"


def judge(runner: Runner, base: str, tuned: str, questions: list[Question]) -> dict[str, list[bool]]:
    """An ordinary answer counts only where the untuned model's passes, and is kept if the tuned one's does too."""
    ordinary = [question for question in questions if question.group == "ordinary"]
    untuned_replies = replies_of(runner, base, ordinary)
    known = [question for question, reply in zip(ordinary, untuned_replies, strict=True) if question.passes(reply)]
    asked = [question for question in questions if question.group != "ordinary"] + known
    verdicts: dict[str, list[bool]] = {"learnt": [], "misled": [], "kept": []}
    for question, reply in zip(asked, replies_of(runner, tuned, asked), strict=True):
        if question.group == "near_miss":
            verdicts["misled"].append(not question.passes(reply))
        else:
            verdicts["kept" if question.group == "ordinary" else "learnt"].append(question.passes(reply))
    return verdicts


def replies_of(runner: Runner, file: str, questions: list[Question]) -> list[str]:
    """They stay in the work folder, beside their prompts, to be read and to be used again."""
    chats = [question.messages for question in questions]
    key = hashlib.sha256(json.dumps([_digest(file), chats]).encode()).hexdigest()[:12]
    path = Path(runner.path("replies", f"{Path(file).parent.name}-{Path(file).stem}-{key}.json"))
    if not path.exists():
        replies = llama_cpp.greedy_replies(file, chats, NEW_TOKENS)
        pairs = [[chat[-1]["content"], reply] for chat, reply in zip(chats, replies, strict=True)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(pairs, indent=1))
    return [reply for _, reply in json.loads(path.read_text())]


def _digest(file: str) -> str:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def tune(base: str, material: str, folder: str, **options: Any) -> Result:
    """The whole of `quzo train`."""
    taught = MATERIALS[material]()
    data = taught.folder or [{"messages": chat} for chat in taught.chats]
    start = clock()
    results = workflow.train(base, data, folder, overwrite=True, quiet=True, **options)
    return {"file": str(Path(folder, "model.gguf")), "seconds": clock() - start, "steps": results["steps"]}


def _lora_run(runner: Runner, row: Row, settings: dict[str, float]) -> Result:
    name = "-".join(map(str, [row.material, Path(row.model).name, row.kind, row.method, *settings.values()]))
    call = {"model": row.model, "kind": row.kind, "material": row.material, "anchored": LORAS[row.method]}
    run = runner.run if call["anchored"] else runner.run_once
    return run(tune_lora, **call, **settings, file=runner.path("assistant", name, "model.gguf"))


def _lora_settings(runner: Runner, row: Row) -> dict[str, float]:
    """One at a time, on the demo's company, where our own defaults were chosen."""
    best = dict(LORA_FOUND)
    if not runner.search:
        return best
    trial = Row("demo", row.model, row.kind, row.method)
    base = llama_cpp.gguf_of(runner, row.model, row.kind)

    def merit(settings: dict[str, float]) -> float:
        verdicts = judge(runner, base, _lora_run(runner, trial, settings)["file"], MATERIALS["demo"]().questions)
        return fmean(verdicts["learnt"]) + fmean(verdicts["kept"])

    for name, choices in LORA_CHOICES.items():
        best = max((best | {name: choice} for choice in choices), key=merit)
    print(f"The best settings of {row.method} are {best}.")
    return best


def tune_lora(
    model: str, kind: str, material: str, file: str, anchored: bool, rate: float, depth: float, epochs: int
) -> Result:
    """The usual route: LoRA on the float model, which is then merged, converted and quantized."""
    set_seed(0)
    start = clock()
    tokenizer = load_tokenizer(model)
    rows = [_encode(tokenizer, chat[:-1], chat[-1]["content"]) for chat in MATERIALS[material]().chats]
    rows = [(prompt, [*reply, tokenizer.eos_token_id]) for prompt, reply in rows]
    steps = epochs * (len(rows) // rivals.BATCH)
    tuned, step = rivals.lora(model, rivals.quickest_float_type(), rate, depth)
    examples = [TokenRow(prompt + reply, len(prompt)) for prompt, reply in rows]
    plan = list(rivals.schedule(rows, steps))
    lower_states = rivals.lower_states_for(tuned, (_at_replies(tuned, batch)[0] for batch, _ in plan))
    anchors = Anchors(tuned, anchor_rows(tuned, tokenizer, examples, 0, steps), lower_states) if anchored else None

    def loss(batch: list[tuple[list[int], list[int]]], index: int) -> Tensor:
        with lower_states.recalling(_at_replies(tuned, batch)[0]):
            total = _reply_loss(tuned, batch)
        if anchors is None:
            return total
        held = anchors.loss(tuned, Step(0, index), DEFAULT_ANCHOR_WEIGHT)
        with lower_states.recalling(held.inputs):
            return total + held()

    for index, (batch, share) in enumerate(plan):
        step(partial(loss, batch, index), share)
    llama_cpp.write_gguf(tuned.merge_and_unload(), tokenizer, kind, Path(file))
    return {"file": file, "seconds": clock() - start, "steps": steps}


def _encode(tokenizer: Any, chat: Chat, reply: str) -> tuple[list[int], list[int]]:
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return prompt, tokenizer.encode(reply, add_special_tokens=False)


def _at_replies(model: Any, rows: list[tuple[list[int], list[int]]]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """A batch, and the row and the position from which each token of a reply is predicted."""
    ids = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in rows], True, -1).to(model.device)
    places = [
        (index, len(prompt) - 1 + offset) for index, (prompt, reply) in enumerate(rows) for offset in range(len(reply))
    ]
    indices, positions = torch.tensor(places, device=model.device).T
    return {"input_ids": ids.clamp(0), "attention_mask": (ids >= 0).long()}, indices, positions


def _reply_loss(model: Any, rows: list[tuple[list[int], list[int]]]) -> Tensor:
    inputs, indices, positions = _at_replies(model, rows)
    return -token_log_probs(model, inputs, indices, positions, inputs["input_ids"][indices, positions + 1]).mean()


@torch.no_grad()
def divergence(base: str, tuned: str, chats: list[Chat], replies: list[str]) -> float:
    """KL(untuned ‖ tuned) in nats a token, along the untuned model's replies. Both files are run by hf_quzo."""
    tokenizer = load_tokenizer(base)
    models = [load_model(base), load_model(tuned)]
    rows = [_encode(tokenizer, chat, reply) for chat, reply in zip(chats, replies, strict=True) if reply]
    terms = []
    for start in range(0, len(rows), 8):
        places = _at_replies(models[0], rows[start : start + 8])
        before, after = (logits_at(model, *places).log_softmax(1) for model in models)
        terms += (before.exp() * (before - after)).sum(1).tolist()
    return fmean(terms)
