import numpy as np
import pytest
from sklearn.metrics import f1_score

from hf_quzo.tasks import Example, Generation, Preference, intervals
from hf_quzo.tasks.metrics import Prediction, compare, score, score_classes, score_loss
from hf_quzo.tasks.template import Prompt
from hf_quzo.tasks.text_match import is_exact, overlap_scores, word_f1
from hf_quzo.workflow.reports.report import verdict

LABELS = ["usual", "rare"]


def test_a_rare_class_counts_in_the_comparison():
    golds = [0] * 264 + [1] * 36
    before = score_classes(LABELS, golds, [0] * 300)
    after = score_classes(LABELS, golds, [0] * 240 + [1] * 24 + [1] * 20 + [0] * 16)
    assert after.metrics["accuracy"] < before.metrics["accuracy"]
    comparison = compare(before, after)
    assert (comparison["metric"], comparison["verdict"]) == ("macro_f1", "better")
    assert compare(after, before)["verdict"] == "worse"
    results = {"before": before.metrics, "after": after.metrics, "comparison": comparison}
    assert verdict(results).startswith("Tuning helped: macro F1 went from 46.8% to 71.2%")


@pytest.mark.parametrize("golds", [[0], [0, 1], [0, 1, 1], [0, 0, 0, 1]])
def test_a_few_rows_that_all_agree_prove_nothing(golds):
    wrong = score_classes(LABELS, golds, [1 - gold for gold in golds])
    right = score_classes(LABELS, golds, golds)
    assert compare(right, wrong)["verdict"] == "unclear"
    assert right.metrics["accuracy_interval"][0] < 0.6
    assert right.metrics["macro_f1_interval"][0] < 0.6
    assert intervals.bounded_mean_interval([1.0] * len(golds))[0] < 0.6


def test_five_written_answers_are_judged_by_their_loss_but_only_upwards():
    task = Generation(template="{q}", label_column="a")
    examples = [task.example({"q": "When?", "a": "in 1987"})] * 5

    def scores(right, loss):
        answers = ["in 1987" if n < right else "in 1999" for n in range(5)]
        return score(task, examples, [Prediction(text, token_losses=[loss + n / 9]) for n, text in enumerate(answers)])

    def judged(after):
        comparison = compare(scores(1, loss=2.0), after)
        return comparison["metric"], comparison["verdict"]

    assert judged(scores(3, loss=0.5)) == ("loss", "better")
    assert judged(scores(0, loss=0.5)) == ("f1", "unclear")
    assert judged(scores(3, loss=4.0)) == ("f1", "unclear")


def test_one_row_gives_a_loss_no_interval():
    before, after = (score_loss([Prediction("", token_losses=[loss])]) for loss in (1.0, 3.0))
    assert before.metrics["loss_interval"] is None
    assert compare(before, after)["verdict"] == "unclear"


@pytest.mark.parametrize("rows", [5, 40])
def test_intervals_cover_the_truth(rows):
    generator = np.random.default_rng(0)

    def answers(golds):
        return np.where(generator.random(len(golds)) < 0.8, golds, 1 - golds)

    many = (generator.random(100_000) < 0.2).astype(int)
    true_f1 = f1_score(many, answers(many), average="macro")

    def covered():
        golds = (generator.random(rows) < 0.2).astype(int)
        before = answers(golds)
        after = answers(golds)
        old, new = (f1_score(golds, given, average="macro") for given in (before, after))
        found = [
            (intervals.mean_interval(generator.normal(1, 1, rows).tolist()), 1),
            (intervals.bounded_mean_interval(generator.beta(0.9, 0.1, rows).tolist()), 0.9),
            (intervals.change_interval((before == golds) * 1.0, (after == golds) * 1.0), 0),
            (intervals.macro_f1_interval(new, golds, after), true_f1),
            (intervals.macro_f1_change_interval(new - old, golds, before, after), 0),
        ]
        return [(low <= truth <= high, high - low) for (low, high), truth in found]

    shares, widths = np.mean([covered() for _ in range(60)], 0).T
    assert shares.min() >= 0.88
    assert widths.max() < 6 / np.sqrt(rows)


@pytest.mark.parametrize(
    ("answer", "reference", "low", "high"),
    [
        ("商店每天晚上八点关门", "商店每天晚上九点关门", 0.85, 0.95),
        ("駅は右側にあります", "駅は左側にあります", 0.85, 0.95),
        ("ร้านเปิดวันจันทร์", "ร้านปิดวันจันทร์", 0.85, 0.99),
        ("दिन", "दान", 0, 0),
        ("கால்", "கோல்", 0, 0),
        ("cafe\u0301 STRASSE", "café Straße", 1, 1),
        ("x < 1", "x > 1", 0.6, 0.7),
    ],
)
def test_texts_of_any_script_are_as_near_as_they_look(answer, reference, low, high):
    example = Example(Prompt(("", ""), ("?",)), references=(reference,))
    assert low <= word_f1(answer, example) <= high
    assert low <= overlap_scores([answer], [example])["rouge_l"] <= high


def test_an_accent_is_exact_however_it_is_stored():
    assert is_exact("cafe\u0301", Example(Prompt(("", ""), ("?",)), references=("café",)))


def test_a_pair_loses_less_the_more_the_chosen_reply_leads():
    task = Preference(template="{prompt}", label_column="chosen", rejected_column="rejected")
    metrics = score(task, [], [Prediction((-1.0, -11.0))]).metrics
    assert (metrics["accuracy"], metrics["loss"]) == (1, pytest.approx(np.log(1 + np.exp(-1))))


def test_a_gain_that_only_reaches_the_commonest_answer_is_not_called_help():
    golds = [0] * 60 + [1] * 40
    before = score_classes(LABELS, golds, [1 - gold for gold in golds])
    after = score_classes(LABELS, golds, [0] * 100)
    results = {"before": before.metrics, "after": after.metrics, "comparison": compare(before, after)}
    assert "no better than always giving the commonest answer" in verdict(results)
