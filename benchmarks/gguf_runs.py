"""The measurements of gguf_files.py. Every model is `FOLDER/NAME/model.gguf`."""

import json
import os
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from commands import peak, quzo
from derived import rows_of
from harness import HERE, Result
from passes import random_batch
from rivals import RIVALS
from tuning import clock, job_for, scores, take_steps

from hf_quzo import load_model, load_tokenizer
from hf_quzo.formats import export_gguf
from hf_quzo.training.losses import sparse_lm_loss

sys.path.append(str(HERE.parent / "tests"))
import llama_cpp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW_TOKENS, CALIBRATION_ROWS = 8, 48, 128


def file_of(folder: str, name: str) -> Path:
    Path(folder, name).mkdir(parents=True, exist_ok=True)
    return Path(folder, name, "model.gguf")


def quantized(folder: str, source: str, name: str, kind: str, *flags: Any) -> Path:
    llama_cpp.run("llama-quantize", *flags, file_of(folder, source), file_of(folder, name), kind, 1)
    return file_of(folder, name)


def make_files(device: str, folder: str, types: list[str]) -> Result:
    export_gguf(load_model(MODEL, "none"), load_tokenizer(MODEL), Path(folder, "float"))
    return {kind: quantized(folder, "float", kind, kind).stat().st_size for kind in types}


def tune_file(device: str, folder: str, kind: str, steps: int) -> Result:
    """The whole command's memory, and the time of its steps and rounding."""
    data, out = Path(os.environ["QUZO_DATA"], "trec"), Path(folder, f"tuned-{kind}")
    flags = ["--model", file_of(folder, kind), "--data", data, "--config", HERE.parent / "examples/recipes/trec.yaml"]
    memory = quzo("train", *flags, "--max_steps", steps, "--output_dir", out, "--overwrite")
    results = json.loads((out / "results.json").read_text())
    return {"accuracy": results["after"]["accuracy"], "seconds": results["train_seconds"], **memory}


def usual_route(device: str, folder: str, types: list[str], seconds: int, rival: dict[str, float]) -> Result:
    """LoRA on the float model, merged, converted in bf16 and quantized. Its own score is the float model's."""
    job, (model, step) = job_for("trec", MODEL), RIVALS["lora"](MODEL, "float32", device, **rival)
    spent, memory, start = take_steps(step, job, 0, seconds)[1], peak(), clock(device)
    export_gguf(merged := model.merge_and_unload().bfloat16(), job.tokenizer, Path(folder, "lora"))
    spent += clock(device) - start
    for kind in types:
        quantized(folder, "lora", f"lora-{kind}", kind)
    disk = 2 * file_of(folder, "lora").stat().st_size  # the original and the merged model
    accuracy = scores(job, merged.float(), job.held_out_rows)["accuracy"]
    return {"accuracy": accuracy, "seconds": spent, "disk": disk, **memory}


def file_accuracy(device: str, folder: str, file: str) -> Result:
    job = job_for("trec", MODEL)
    return {"accuracy": scores(job, load_model(str(file_of(folder, file))), job.held_out_rows)["accuracy"]}


def served_accuracy(device: str, folder: str, file: str, like: str) -> Result:
    """By the request that `quzo train` wrote beside the file of that type."""
    request = json.loads(Path(folder, f"tuned-{like}", "request.json").read_text())
    words, right = job_for("trec", MODEL).data.task.label_words, []
    with llama_cpp.serving(file_of(folder, file)) as post:
        for row in rows_of("trec", "validation"):
            reply = post("/completion", **request | {"prompt": request["prompt"].replace("<text>", row["text"])})
            right.append(reply["content"].strip() == words[row["coarse_label"]])
    return {"accuracy": fmean(right)}


@torch.no_grad()
def agreement(device: str, folder: str, file: str) -> Result:
    """llama.cpp answers greedily, and we say which token we would have taken at each place of its answer."""
    path, texts = file_of(folder, file), []
    tokenizer = load_tokenizer(str(path))
    with llama_cpp.serving(path) as post:
        for row in rows_of("alpaca", "validation")[:PROMPTS]:
            chat = [{"role": "user", "content": row["instruction"]}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            reply = post("/completion", prompt=ids, n_predict=NEW_TOKENS, temperature=0, return_tokens=True)
            texts.append((ids, reply["tokens"]))
    result: Result = {"positions": sum(len(answer) for _, answer in texts)}
    for activations in ("int8", "float"):
        model, same = load_model(str(path), activations=activations), 0
        for ids, answer in texts:
            ours = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].argmax(1)
            same += int((ours == torch.tensor(answer)).sum())
        result[activations] = same / result["positions"]
    return result


@torch.no_grad()
def prompt_rates(device: str, folder: str, kind: str) -> Result:
    """Tokens a second over one row of 512 with the last scored, the best of three. Each side takes its turn."""
    path, threads = quantized(folder, "float", f"timed-{kind}", kind), torch.get_num_threads()
    model, batch, ours, theirs = load_model(str(path)), random_batch(MODEL, 1, 512, 1, device), [], []
    for _ in range(3):
        start = time.perf_counter()
        float(sparse_lm_loss(model, batch, None))
        ours.append(512 / (time.perf_counter() - start))
        report = llama_cpp.run("llama-bench", "-m", path, "-p", 512, "-n", 0, "-r", 1, "-t", threads, "-o", "json")
        theirs.append(json.loads(report)[0]["avg_ts"])
    return {"ours": max(ours), "llama.cpp": max(theirs)}


def untuned_losses(device: str, folder: str) -> Result:
    """Both the importance matrix and our rounding are fitted on Alpaca's training rows."""
    job, text, matrix = job_for("alpaca", MODEL, weights="int4"), Path(folder, "rows.txt"), Path(folder, "matrix.gguf")
    rows = (job.scorer.collate([row])["input_ids"][0] for row in job.train_rows[:CALIBRATION_ROWS])
    text.write_text("\n".join(map(job.tokenizer.decode, rows)), encoding="utf-8")
    sample = ["-f", text, "--parse-special", "--chunks", 16, "--no-ppl"]
    llama_cpp.run("llama-imatrix", "-m", file_of(folder, "float"), *sample, "-o", matrix, "-t", 1)
    loaders = {
        "int8": lambda: load_model(MODEL, "int8"),
        "int4, as `quzo train` makes it": job.load,
        "int4, without rows to fit on": lambda: load_model(MODEL, "int4"),
        "Q4_0 with an importance matrix": lambda: load_model(
            str(quantized(folder, "float", "Q4_0-matrix", "Q4_0", "--imatrix", matrix))
        ),
    }
    return {name: scores(job, load(), job.held_out_rows[:32])["loss"] for name, load in loaders.items()}
