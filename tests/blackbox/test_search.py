import numpy as np
import pytest
from scipy.special import softmax

from hf_quzo.blackbox.user.calibration import Calibration, cross_calibrated
from hf_quzo.blackbox.user.schedule import guided_population, schedule_for
from hf_quzo.blackbox.user.search import Search


def accuracy_after_search(guided, calibrated=False, shift=0.0):
    """On a linear problem and unseen rows. With `shift`, vectors also raise labels for all rows alike."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 3, 6))
    mixing = rng.normal(size=(6, 500)) / 20
    mixing[0] *= 4  # the feature that z moves most says nothing of the label
    effect = features @ mixing
    golds = features[..., 1:].sum(2).argmax(1)
    start = rng.normal(size=(600, 3)) / 40
    common = shift * rng.normal(size=(3, 500))
    search = Search([0.0] * 500, 1.0, 20, 0, guided, calibrated)
    for rows in np.arange(160).reshape(5, 32):
        scores = [start[rows] + effect[rows] @ z + common @ z + shift * np.array([50, 0, 0]) for z in search.ask()]
        search.tell(np.stack(scores), np.eye(3)[golds[rows]], np.ones(32), rows)
    return ((start + effect @ search.best_guess).argmax(1) == golds)[160:].mean()


def test_the_guided_search_beats_plain_cma_es_and_leaves_numpys_generator_alone():
    state = np.random.get_state()[1].copy()
    assert accuracy_after_search(True) > max(0.8, accuracy_after_search(False) + 0.1)
    assert (np.random.get_state()[1] == state).all()


def test_under_calibration_the_search_ignores_what_moves_all_rows_alike():
    assert accuracy_after_search(True, True, 0.1) > max(0.75, accuracy_after_search(True, False, 0.1) + 0.1)


def test_a_row_that_comes_again_counts_once():
    rng = np.random.default_rng(0)
    distances = []
    effect = rng.normal(size=(8, 2, 5)) / 5
    golds = np.arange(8) % 2
    for new_rows in (0, 8):
        search = Search([0.0] * 5, 1.0, 6, 0, True)
        for generation in range(20):
            rows = np.arange(8) + generation * new_rows
            search.tell(np.stack([effect @ z for z in search.ask()]), np.eye(2)[golds], np.ones(8), rows)
        distances.append(np.linalg.norm(search.best_guess))
    assert distances[0] < distances[1] / 1.2


def test_calibration_undoes_a_bias_and_swapped_words():
    rng = np.random.default_rng(0)
    golds = np.arange(300) % 3
    scores = np.eye(3)[golds][:, [1, 0, 2]] + [-2, -9, -5] + rng.normal(size=(300, 3)) / 5
    calibration = Calibration.fit(scores[:150], np.eye(3)[golds[:150]], np.ones(150))
    assert (calibration(scores[150:]).argmax(1) == golds[150:]).mean() > 0.95


def test_calibration_magnifies_scores_that_differ_little():
    targets = np.eye(2)[np.arange(60) % 2]
    scores = targets / 80
    assert softmax(Calibration.fit(scores, targets, np.ones(60))(scores), 1)[0, 0] > 0.8


def test_calibration_is_not_judged_on_the_labels_that_it_was_fitted_to():
    scores = 5 * np.random.default_rng(0).normal(size=(40, 20))
    golds = np.arange(40) % 20
    weights = np.ones(40)
    assert (Calibration.fit(scores, np.eye(20)[golds], weights)(scores).argmax(1) == golds).mean() > 0.6
    assert (cross_calibrated(scores, np.eye(20)[golds], weights).argmax(1) == golds).mean() < 0.25


@pytest.mark.parametrize(("rows", "budget"), [(3, 6), (30, 100), (2000, 600), (2000, 7)])
def test_a_schedule_keeps_to_the_budget_and_never_trains_on_held_out_rows(rows, budget):
    schedule = schedule_for(rows, budget, 32, guided_population(budget, 32), 0)
    assert budget - schedule.population < schedule.evaluations <= budget
    assert schedule.batches
    searched = {row for batch in schedule.batches for row in batch}
    choosing = schedule.calibrating[: schedule.choosing]
    assert choosing
    assert schedule.scored
    assert searched.isdisjoint(choosing + schedule.scored)
    assert set(schedule.calibrating).isdisjoint(schedule.scored)


def test_the_search_follows_probabilities_that_labels_would_lose():
    effect = np.random.default_rng(0).normal(size=(200, 2, 4))
    best = np.array([1.0, -1.0, 0.5, 0.0])
    targets = [0.5, 0] + softmax(effect @ best, 1) / 2
    assert not targets.argmax(1).any()
    search = Search([0.0] * 4, 1.0, 5, 0, True, True)
    for rows in np.arange(200).reshape(5, 40):
        search.tell(np.stack([effect[rows] @ z for z in search.ask()]), targets[rows], np.ones(40), rows)
    assert np.corrcoef(search.best_guess, best)[0, 1] > 0.95
