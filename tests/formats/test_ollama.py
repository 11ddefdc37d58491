"""From a model in Ollama's store, and back into it."""

import json
import re
import shlex

import numpy as np
import peft
import pytest
import torch
from gguf_files import CHATML, TOKENS, WIDTH, random_values, write_file
from llama_cpp import log_probs_after, needs_llama_cpp, serving
from ollama import needs_ollama, running_ollama
from processes import ROOT
from runs import trained

from hf_quzo import QuZOError, load_model, load_tokenizer, workflow
from hf_quzo.cli import main
from hf_quzo.formats import export_gguf_adapter

pytestmark = needs_ollama

SYSTEM = {"role": "system", "content": 'Say "no" {{ .Prompt }}'}
QUESTION = {"role": "user", "content": "a row?"}
LONGER = [QUESTION, {"role": "assistant", "content": "no"}, {"role": "user", "content": "naïve\nrow"}]
CHATS = [[QUESTION], [SYSTEM, QUESTION], LONGER, [SYSTEM, *LONGER]]

JINJA = {
    "a default system prompt": "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    'Be """kind""" \\o/<|im_end|>\n{% endif %}' + CHATML,
    "its own BOS and end": "{{ bos_token }}" + CHATML.replace("<|im_end|>", "<|fin|>"),
    "the system prompt in the last turn": "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[Q] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} | {% endif %}"
    "{{ m.content }}[/Q]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
}
GO = {
    "one exchange at a time": "{{ if .System }}<<{{ .System }}>>\n{{ end }}{{ with .Prompt }}Q: {{ . }}\n{{ end }}"
    "A: {{ .Response }}<|fin|>\n",
    "the last reply left open": """{{- if or .System .Tools }}<|im_start|>system
{{ .System }}{{ range .Tools }} {{ .Function.Name | toTypeScriptType }}{{ end }}<|im_end|>
{{ end }}
{{- /* the turns */ -}}
{{- $turn := -1 -}}
{{- range $i, $m := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if eq .Role "system" }}{{ continue }}
{{- else if eq $m.Role "user" "tool" }}<|im_start|>user {{- " "}}{{ $turn = $i }}
{{ .Content }}<|im_end|>
{{ else }}<|im_start|>bot {{ (index $.Messages $turn).Role | json }}
{{ .Content }}{{ if not $last }}<|im_end|>
{{ end }}
{{- end }}
{{- if and (ne .Role "assistant") $last }}<|im_start|>bot {{ json .Role }}
{{ end }}
{{- end }}""",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture
def ollama(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(server.store))
    return server


def write_model(path, case="llama", **options):
    """Its likeliest token is a letter. Ollama holds back half a character, and then reports on a later token."""
    is_letter = np.array([token.isascii() and token.isalpha() for token in TOKENS])
    head = random_values("head", (len(TOKENS), WIDTH)) * is_letter[:, None]
    return write_file(path, case, tensors={"output.weight": head}, **options)


def create(ollama, name, folder, *lines, **file):
    write_model(folder / "base.gguf", **file)
    (folder / "Modelfile").write_text("\n".join(["FROM ./base.gguf", *lines]))
    ollama.create(name, folder / "Modelfile")


def our_prompt(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@torch.no_grad()
def assert_same_tokens(ollama, name, model, tokenizer, chat):
    """Ollama does not show its tokens. It shows their number, and what the model makes of them."""
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = ollama.chat(name, chat, {"num_predict": 1}, logprobs=True, top_logprobs=10)
    assert reply["prompt_eval_count"] == len(ids)
    theirs = torch.tensor([item["logprob"] for item in reply["logprobs"][0]["top_logprobs"]])
    ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(10).values
    torch.testing.assert_close(theirs, ours, atol=0.08, rtol=0)


@pytest.mark.parametrize("kind", JINJA)
def test_ollama_is_fed_the_tokens_of_the_files_chat_template(kind, ollama, tmp_path):
    metadata = {"tokenizer.chat_template": JINJA[kind], "tokenizer.ggml.add_bos_token": True}
    path = write_model(tmp_path / "x.gguf", metadata=metadata)
    model = load_model(path)
    tokenizer = load_tokenizer(path)
    model.save_pretrained(tmp_path / "out")
    ollama.create("plain", tmp_path / "out/Modelfile")
    for chat in CHATS:
        assert "<s>" + ollama.prompt("plain", chat) == our_prompt(tokenizer, chat)
    assert_same_tokens(ollama, "plain", model, tokenizer, CHATS[-1])


@pytest.mark.parametrize("kind", GO)
def test_a_model_is_read_from_the_store_with_its_settings_and_goes_back(kind, ollama, tmp_path):
    settings = [f'TEMPLATE """{GO[kind]}"""', "SYSTEM Be brief.", "PARAMETER top_k 7", "PARAMETER stop Q:"]
    create(ollama, "you/Base:small", tmp_path, *settings)
    before = {path: path.stat().st_mtime_ns for path in ollama.store.rglob("*")}
    tokenizer = load_tokenizer("ollama:you/base:small")
    tuned = trained(tmp_path / "out", model="ollama:you/base:small", max_steps=1)
    tuned.save_model()
    assert before == {path: path.stat().st_mtime_ns for path in ollama.store.rglob("*")}
    end = "<|fin|>" if "<|fin|>" in GO[kind] else "<|im_end|>"
    assert tokenizer.apply_chat_template(LONGER[:2], tokenize=False).endswith(f"no{end}")
    ollama.create("tuned", tmp_path / "out/Modelfile")
    for chat in CHATS:
        prompt = our_prompt(tokenizer, chat)
        assert prompt == ollama.prompt("you/Base:small", chat) == ollama.prompt("tuned", chat)
        assert prompt == our_prompt(load_tokenizer(tmp_path / "out"), chat)
    assert_same_tokens(ollama, "tuned", tuned.model, tokenizer, LONGER)
    shown = ollama.client.post("/api/show", json={"model": "tuned"}).json()
    parameters = {tuple(line.split(None, 1)) for line in shown["parameters"].splitlines()}
    assert parameters == {("top_k", "7"), ("repeat_penalty", "1"), ("stop", '"Q:"'), ("stop", json.dumps(end))}
    assert (shown["template"], shown["system"]) == (GO[kind], "Be brief.")
    assert str(tmp_path.parent) not in (tmp_path / "out/Modelfile").read_text()


@needs_llama_cpp
@pytest.mark.parametrize("kind", GO)
def test_llama_server_prompts_the_result_as_ollama_does(kind, ollama, tmp_path):
    create(ollama, "base", tmp_path, f'TEMPLATE """{GO[kind]}"""', "SYSTEM Be brief.")
    trained(tmp_path / "out", model="ollama:base", max_steps=1).save_model()
    with serving(tmp_path / "out/model.gguf") as ask:
        for chat in CHATS:
            assert ask("/apply-template", messages=chat)["prompt"] == ollama.prompt("base", chat)


def test_a_classifier_gets_its_tasks_prompt_whatever_came_before(ollama, tmp_path):
    create(ollama, "base", tmp_path)
    rows = [{"text": f"row {n}", "label": "yes" if n % 2 else "no"} for n in range(12)]
    workflow.train("ollama:base", rows, tmp_path / "out", max_steps=1, template='"""{{.}} {text} ->', quiet=True)
    ollama.create("labels", tmp_path / "out/Modelfile")
    assert ollama.prompt("labels", LONGER) == '"""{.} naïve\nrow ->'


@pytest.mark.parametrize(
    ("case", "architecture", "keys", "names"),
    [
        ("gemma3", "gemma3", {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 30.0}, {}),
        ("gpt-oss", "gptoss", {"rope.scaling.type": None}, {"attn_output": "attn_out", "sinks.weight": "sinks"}),
    ],
)
def test_a_file_in_ollamas_own_names_computes_what_ollamas_engine_does(
    case, architecture, keys, names, ollama, tmp_path
):
    def renamed(name):
        for usual, own in (names | {case: architecture}).items():
            name = name.replace(usual, own)
        return name

    keys = keys | {"rope.scaling.attn_factor": None, "attention.key_length": 16, "attention.value_length": 16}
    # Ollama's windows hold one token more than llama.cpp's and the models' own, so the text stays within them.
    keys |= {"attention.sliding_window": 256, "attention.sliding_window_pattern": None}
    create(ollama, "own", tmp_path, 'TEMPLATE """{{ .Prompt }}."""', case=case, keys=keys, renamed=renamed, kind="Q8_0")
    chat = [{"role": "user", "content": ("abcdefghijklmnpqstuvwxyz" * 4)[:80]}]
    assert_same_tokens(ollama, "own", load_model("ollama:own"), load_tokenizer("ollama:own"), chat)


@needs_llama_cpp
def test_a_lora_goes_to_both_as_a_gguf_adapter(ollama, tmp_path):
    base = write_model(tmp_path / "base.gguf", "qwen2")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=4, init_lora_weights=False)
    model = peft.get_peft_model(load_model(base), config).eval()
    export_gguf_adapter(model, load_tokenizer(base), tmp_path)
    ollama.create("adapted", tmp_path / "Modelfile")
    assert_same_tokens(ollama, "adapted", model, load_tokenizer(base), LONGER)
    with pytest.raises(QuZOError, match="has an ADAPTER"):
        load_model("ollama:adapted")
    base = write_model(tmp_path / "llama.gguf")  # whose rows are in another order
    model = peft.get_peft_model(load_model(base), config).eval()
    export_gguf_adapter(model, load_tokenizer(base), tmp_path / "llama")
    ids = list(range(40, 70))
    with serving(base, "--lora", tmp_path / "llama/adapter.gguf") as ask:
        theirs = log_probs_after(ask, ids, len(TOKENS))
    ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).detach()
    assert (ours - theirs).std() < 0.08 * theirs.std()


def test_a_missing_model_is_named_with_those_that_are_there(ollama, tmp_path):
    create(ollama, "base", tmp_path)
    with pytest.raises(QuZOError, match=r"ollama pull bass.*It has:.*[Bb]ase:latest"):
        load_model("ollama:bass")


def test_the_tutorial_goes_from_ollama_to_ollama(ollama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    create(ollama, "smollm2:135m-instruct-q4_K_M", tmp_path, "PARAMETER num_predict 4", "PARAMETER num_thread 1")
    page = (ROOT / "docs/tutorial-gguf.md").read_text(encoding="utf-8")
    replies = []
    for line in "".join(re.findall(r"(?s)```bash\n(.*?)```", page)).splitlines():
        program, command, *arguments = shlex.split(line)
        if program == "quzo":
            shorter = ["--max_steps", "1", "--max_new_tokens", "2"] if "chats" in line else ["--max_steps", "1"]
            assert main([command, *arguments, *(shorter if command == "train" else ())]) == 0
        elif command == "create":
            ollama.create(arguments[0], tmp_path / arguments[2])
        else:
            replies.append(ollama.run(command, *arguments))
    assert len(replies) == 2
    assert all(reply.strip() for reply in replies)
    assert "prediction" in (tmp_path / "out/answers.csv").read_text().splitlines()[0]
    assert "ADAPTER" in ollama.run("show", "small", "--modelfile")
