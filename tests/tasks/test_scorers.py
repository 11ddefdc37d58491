import math

import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from hf_quzo.tasks import Generation, TaskOptions, infer_task, read_splits
from hf_quzo.tasks.scorers import scorer_for


def prepared(rows, arch="llama", **options):
    model, table = tiny_model(arch), read_splits(rows)[0]
    task = infer_task(table, TaskOptions(**options))
    scorer = scorer_for(task, tiny_tokenizer(arch), model.config)
    return model, scorer, scorer.encode_all(task.examples(table.rows)[0], training=True)[0]


@pytest.mark.parametrize("arch", ["llama", "roberta", "t5"])
@torch.no_grad()
def test_sixty_labels_of_several_tokens_form_a_distribution_whose_mode_is_predicted(arch):
    words = [f"card {n}" for n in range(59)] + ["card"]
    model, scorer, rows = prepared(
        [{"text": "the same text", "label": word} for word in words * 2], arch, task="classification"
    )
    chances = {row.example.gold: math.exp(-scorer.loss(model, scorer.collate([row]))) for row in rows[:60]}
    (prediction,) = scorer.predict(model, rows[:1])
    assert sum(chances.values()) == pytest.approx(1, abs=1e-4)
    assert prediction.answer == max(chances, key=chances.get)
    assert prediction.confidence == pytest.approx(max(chances.values()), abs=1e-4)


@torch.no_grad()
def test_options_are_scored_by_their_likelihood_however_many_there_are():
    rows = [{"question": "Q", "choices": options, "answer": "B"} for options in (["x", "a long one"], ["p", "q", "rs"])]
    model, scorer, encoded = prepared(rows)
    losses = []
    for row in encoded:
        ids = [torch.tensor([row.context.before + option]) for option in row.answers]
        labels = [sequence.where(torch.arange(sequence.shape[1]) >= len(row.context.before), -100) for sequence in ids]
        means = torch.stack(
            [-model(sequence, labels=wanted).loss for sequence, wanted in zip(ids, labels, strict=True)]
        )
        losses.append(-means.log_softmax(0)[1])
    torch.testing.assert_close(scorer.loss(model, scorer.collate(encoded)), sum(losses) / 2)


def test_truncation_keeps_the_answer_the_template_and_the_passage_that_holds_the_answer():
    row = {
        "context": "Fill. Zed won. " + "Fill it. " * 60,
        "question": "Who?",
        "answers": {"text": ["Zed"], "answer_start": [6]},
    }
    _, scorer, (encoded,) = prepared([row], max_length=80)
    decode = scorer.encoder.tokenizer.decode
    assert encoded.context.is_truncated
    assert len(encoded.context.before) + len(encoded.answers[0]) <= 80
    assert decode(encoded.answers[0]) == " Zed\n"
    assert "Zed" in decode(encoded.context.before)
    assert decode(encoded.context.before).endswith("Question: Who?\nAnswer:")


def test_a_mask_in_a_users_text_is_not_the_templates():
    rows = [{"text": "a <mask> here", "label": label} for label in "xy"]
    _, scorer, encoded = prepared(rows, "roberta", template="{text} is <mask>.")
    batch = scorer.collate(encoded[:1])
    assert scorer.encoder.tokenizer.decode(batch["input_ids"][0, : batch["positions"][0]]).endswith("here is ")


@pytest.mark.parametrize(("second", "parts"), [(["p", "qr"], 2), (["p", "q", "rs"], 1)])
@torch.no_grad()
def test_questions_have_a_loss_each_if_they_have_as_many_options(second, parts):
    rows = [{"question": "Q", "choices": options, "answer": "B"} for options in (["x", "a long one"], second)]
    model, scorer, encoded = prepared(rows)
    alone = torch.stack([scorer.loss(model, scorer.collate([row])) / 2 for row in encoded])
    torch.testing.assert_close(scorer.row_losses(model, scorer.collate(encoded)), alone.view(parts, -1).sum(1))


def test_packed_text_has_each_token_but_the_first_as_a_target_once():
    texts = ["abcdefghij", "klmnopq", "rstuvwxyz"]
    _, scorer, rows = prepared([{"text": text} for text in texts], task="text", max_length=8)
    assert tiny_tokenizer().decode(scorer.collate(rows)["targets"]) == "</s>".join([*texts, ""])[1:]


@pytest.mark.parametrize(("single_line", "answer", "written"), [(False, "a\nb", 4), (True, "a", 2)])
def test_writing_stops_at_the_end_token_or_the_end_of_a_single_line(single_line, answer, written):
    model = tiny_model()
    tokenizer = tiny_tokenizer()
    script = tokenizer.encode("a\nb</s>cdef")
    task = Generation(template="{q}", label_column="a", single_line=single_line, max_new_tokens=len(script))
    tokens = iter(script)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(tokens)), 99))
    scorer = scorer_for(task, tokenizer, model.config)
    (prediction,) = scorer.predict(model, [scorer.encode(task.example({"q": "?"}, labelled=False))])
    assert (prediction.answer, list(tokens)) == (answer, script[written:])
