"""Each kind of task from a file to its predictions, and the ways of using the result."""

import io
import json
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers as hf
from runs import config, logged, rows
from tiny import save_tiny, tiny_model, tiny_tokenizer

import hf_quzo
from hf_quzo import Predictor, QuZOError, workflow
from hf_quzo.cli import main
from hf_quzo.tasks import Generation, Prediction, score
from hf_quzo.tasks.scorers.pairs import PairScorer
from hf_quzo.workflow.files.job_inputs import read_job
from hf_quzo.workflow.run import memory
from hf_quzo.workflow.run.job import Job

SIGNS = [(n, "+#"[n % 2]) for n in range(120)]
KINDS = {
    "regression": [{"text": f"{n} {sign}", "score": (n % 2) * 10 + n % 12 / 10} for n, sign in SIGNS],
    "multi_label": [{"text": f"{n} {sign}", "tags": ["a", "a, b"][n % 2] if n > 3 else "b"} for n, sign in SIGNS],
    "preference": [{"prompt": f"{n}", "chosen": "yes", "rejected": "no"} for n, _ in SIGNS],
    "text": [{"id": n, "text": f"abc abc {n}"} for n, _ in SIGNS],
    "generation": [
        {"messages": [{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "ok"}]} for n, _ in SIGNS
    ],
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    save_tiny("llama", folder / "base")
    for kind, data in KINDS.items():
        workflow.train(
            folder / "base",
            data,
            folder / kind,
            max_steps=20,
            max_length=32,
            learning_rate={"regression": 4}.get(kind),
            template={"regression": "{text}"}.get(kind),
            quiet=True,
        )
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_is_inferred_learnt_scored_again_and_predicted(kind, tuned):
    results = json.loads((tuned / kind / "results.json").read_text())
    assert (results["task"], results["comparison"]["verdict"]) == (kind, "better")
    assert results["general_loss"]["after"] != results["general_loss"]["before"]
    assert workflow.evaluate(tuned / kind, KINDS[kind][:12], quiet=True).keys() == results["after"].keys()
    found = [row["prediction"] for row in workflow.predict(tuned / kind, KINDS[kind][4:6], quiet=True)]
    if kind == "regression":
        assert found[0] < 5 < found[1]
    elif kind == "multi_label":
        assert all(cell.split(", ")[0] == "a" for cell in found)
    else:
        assert all(isinstance(text, str) for text in found)


@pytest.mark.parametrize(("kind", "writes"), [("generation", True), ("preference", False)])
def test_an_estimate_counts_new_tokens_only_where_a_run_writes(kind, writes, tuned, monkeypatch):
    monkeypatch.setattr(memory, "predicted_peak", lambda model, weights, tokens, written: written)
    found = workflow.estimate(tuned / "base", KINDS[kind], no_trial=True, quiet=True)
    assert (found["peak_memory_bytes"] > 0) == writes


@pytest.mark.parametrize("kind", [*KINDS, "classification", "multiple_choice"])
def test_the_parts_of_a_long_batch_add_up_to_its_loss(kind, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_quzo.modeling.rows.TOKENS_AT_ONCE", 30)
    uneven = {
        "classification": [{"text": "x" * n, "label": "ab"[n % 2]} for n in range(1, 21)],
        "multiple_choice": [{"question": "x" * n, "choices": ["a" * n, "b"], "answer": "A"} for n in range(1, 21)],
        "generation": [{"prompt": f"{n}", "completion": "ok " * n} for n in range(1, 21)],
    }
    job = Job.prepare(str(tuned / "base"), *read_job((KINDS | uneven)[kind], None, None, None, {}), None)
    trainer = job.trainer(job.load(), job.config(tmp_path), [])
    batch = next(iter(trainer.get_train_dataloader()))
    parts = [part().item() for part in trainer._partial_losses(trainer.model, batch, None)]
    assert len(parts) > 1
    assert sum(parts) == pytest.approx(trainer.compute_loss(trainer.model, batch).item(), rel=2e-3)


@pytest.mark.parametrize("arch", ["roberta", "t5"])
@pytest.mark.parametrize("kind", ["regression", "multi_label"])
def test_questions_are_asked_of_other_families_too(kind, arch, tmp_path):
    results = workflow.train(save_tiny(arch, tmp_path / "base"), KINDS[kind], tmp_path / "out", max_steps=3, quiet=True)
    assert (results["estimator"], results["after"]["rows"]) == ("probe", 12)


def test_preferences_follow_a_chat_from_the_command_line(tuned, tmp_path):
    pairs = [
        {
            "prompt": row["messages"][:1],
            "chosen": [{"role": "assistant", "content": "no"}],
            "rejected": row["messages"][1:],
        }
        for row in KINDS["generation"]
    ]
    assert (
        workflow.train(tuned / "generation", pairs, tmp_path, max_steps=8, quiet=True)["comparison"]["verdict"]
        == "better"
    )


def test_dpo_follows_sft_on_one_model_with_that_model_as_its_reference(tmp_path):
    data, model = datasets.Dataset.from_list(KINDS["preference"][:32]), tiny_model()
    shared = {"args": config(tmp_path, max_steps=10, learning_rate=4), "processing_class": tiny_tokenizer()}
    hf_quzo.QuZOSFTTrainer(model, train_dataset=data.rename_column("chosen", "completion"), **shared).train()
    trainer = hf_quzo.QuZODPOTrainer(model, train_dataset=data, **shared)
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(0.6931, abs=1e-3)
    assert logged(trainer, "loss")[-1] < 0.6


def test_a_seq2seq_script_ports_by_two_names(tmp_path):
    args = hf_quzo.QuZOSeq2SeqConfig(
        tmp_path, max_steps=25, predict_with_generate=True, generation_max_length=2, report_to="none"
    )
    trainer = hf_quzo.QuZOSeq2SeqTrainer(tiny_model("t5", tie_word_embeddings=False), args, train_dataset=rows("t5"))
    before = trainer.evaluate(rows("t5", 8), max_length=2)["eval_loss"]
    trainer.train()
    found = trainer.predict(rows("t5", 8))
    assert found.metrics["test_loss"] < before - 0.3
    written = found.predictions != trainer.model.config.pad_token_id
    assert written[:, 1].all() and not written[:, 2:].any()
    assert not torch.tensor(found.predictions).is_floating_point()
    with pytest.raises(QuZOError, match="QuZOSeq2SeqTrainer"):
        hf_quzo.QuZOTrainer(tiny_model("t5"), hf.Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True))


def test_a_predictor_answers_a_text_a_row_a_conversation_or_a_list(tuned):
    predictor = Predictor.from_pretrained(tuned / "regression")
    low, nothing, high = predictor(["4 +", "", {"text": "5 #"}])
    assert (predictor("4 +"), nothing, predictor.predict({"Text": "5 #"})) == (
        pytest.approx(low, rel=1e-3),
        None,
        pytest.approx(high, rel=1e-3),
    )
    with pytest.raises(QuZOError, match="reads 'text'"):
        predictor({"other": "4 +"})
    chatting = Predictor.from_pretrained(tuned / "generation")
    assert chatting("7") == chatting([{"role": "user", "content": "7"}])


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("4 +\n\n5 #\n", "{}\n\n{}\n"),
        ("id;text\n1;4 +\n2;5 #\n", "id;text;prediction\n1;4 +;{}\n2;5 #;{}\n"),
        (
            '{"text": "4 +"}\n{"text": "5 #"}\n',
            '{{"text": "4 +", "prediction": {}}}\n{{"text": "5 #", "prediction": {}}}\n',
        ),
    ],
)
def test_predict_works_in_a_pipe(given, shown, tuned, monkeypatch, capfd):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
    assert main(["predict", "--model", str(tuned / "regression")]) == 0
    assert capfd.readouterr().out == shown.format(*Predictor.from_pretrained(tuned / "regression")(["4 +", "5 #"]))


def test_chat_streams_each_reply_and_keeps_the_conversation(tuned, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("7\n\n8\n"))
    messages = workflow.chat(tuned / "generation", max_new_tokens=4)
    assert [message["content"] for message in messages[::2]] == ["7", "8"]
    assert capsys.readouterr().out.split() == " ".join(message["content"] for message in messages[1::2]).split()
    assert main(["chat", "--model", str(tuned / "regression")]) == 2


def test_a_dry_run_marks_what_is_taught_and_prose_can_be_a_text_file(tuned, tmp_path, capsys):
    workflow.train(tuned / "base", KINDS["generation"], dry_run=True)
    assert "</s>assistant: ⟦ok</s>⟧" in capsys.readouterr().out
    (tmp_path / "book.txt").write_text("One, two.\nThree\n\n\nFour\n\nFive")
    assert workflow.train(tuned / "base", tmp_path / "book.txt", task="text", dry_run=True)["data"]["rows"] == 3


def text_scores(right, *answers):
    task = Generation(template="{q}", label_column="a")
    predictions = [Prediction(answer, token_losses=[1.0]) for answer in answers]
    return score(task, [task.example({"q": "q", "a": right})] * len(answers), predictions).metrics


def test_json_is_scored_by_its_fields_and_long_text_by_rouge_and_chrf():
    found = text_scores('{"a": 1, "b": {"c": "x"}}', '{"b":{"c":"x"},"a":1}', '{"a": -1, "b": {"c": "x"}}', "a 1 b c x")
    assert [found[name] for name in ("exact_match", "valid_json", "field_f1")] == pytest.approx([0, 2 / 3, 0.5])
    right = " ".join(["раз", "два", "три", "четыре"] * 3)
    assert text_scores(right, right)["chrf"] == pytest.approx(1)
    assert text_scores(right, " ".join(right.split()[:6]))["rouge_l"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("task", "is_held"), [("generation", True), ("classification", False)])
def test_a_chat_model_is_held_in_place_unless_it_becomes_a_classifier(task, is_held, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_quzo.training.trainer.is_chat_model", lambda *_: True)
    data = [{"text": f"q {n}", "label": "ab"[n % 2]} for n in range(20)]
    job = Job.prepare(save_tiny("llama", tmp_path / "base"), *read_job(data, None, None, None, {"task": task}), None)
    trainer = job.trainer(job.load(), job.config(tmp_path / "out", max_steps=1), [])
    trainer.train()
    assert ("anchor_loss" in trainer.state.log_history[0]) == is_held


def test_a_short_run_encodes_and_scores_only_a_sample_of_many_rows(tuned):
    rows = [{"prompt": f"{n}", "completion": f"{n + 1}"} for n in range(20_000)]
    data = workflow.train(tuned / "base", rows, max_steps=30, dry_run=True, quiet=True)["data"]
    assert (data["train_rows"], data["unread_rows"], data["held_out_rows"]) == (2_000, 16_000, 100)


def test_dpo_takes_baselines_of_only_the_pairs_that_it_reads(tuned, tmp_path, monkeypatch):
    counts = []
    with_baselines = PairScorer.with_baselines

    def counting(self, model, rows, batch_size):
        counts.append(len(rows))
        return with_baselines(self, model, rows, batch_size)

    monkeypatch.setattr(PairScorer, "with_baselines", counting)
    workflow.train(tuned / "base", KINDS["preference"], tmp_path, max_steps=2, quiet=True)
    assert counts == [32]


def test_a_data_frame_is_read_as_its_rows_are(tuned, tmp_path):
    frame = datasets.Dataset.from_list(KINDS["regression"]).to_pandas()
    results = workflow.train(tuned / "base", frame, tmp_path, eval_data=frame[:9], max_steps=1, quiet=True)
    assert (results["data"]["train_rows"], results["after"]["rows"]) == (120, 9)


@pytest.mark.parametrize(("estimator", "limit"), [("auto", 524_288), ("qrge2", 32_768)])
def test_the_length_limit_follows_the_memory_and_the_rows_that_go_at_once(estimator, limit, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=8 * 2**30))
    monkeypatch.setattr("hf_quzo.tasks.scorers.encoding.context_length", lambda *_: 10**6)
    data = read_job(KINDS["regression"], None, None, None, {"estimator": estimator})
    assert Job.prepare(save_tiny("llama", tmp_path), *data, None).scorer.encoder.max_length == limit


def test_a_predictor_warns_of_a_text_that_it_cut(tuned):
    with pytest.warns(UserWarning, match=r"Truncated 1 row\b"):
        Predictor.from_pretrained(tuned / "regression")("4 + " * 50)
