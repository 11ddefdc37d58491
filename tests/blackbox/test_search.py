import numpy as np
import pytest

from hf_quzo.blackbox.user.calibration import Calibration, cross_calibrated
from hf_quzo.blackbox.user.schedule import guided_population, schedule_for
from hf_quzo.blackbox.user.search import Search


def accuracy_after_search(guided, calibrated=False, shift=0.0):
    """On a linear problem and unseen rows. With `shift`, vectors also raise labels for all rows alike."""
    chance = np.random.default_rng(0)
    features, mixing = chance.normal(size=(600, 3, 6)), chance.normal(size=(6, 500)) / 20
    mixing[0] *= 4  # the feature that z moves most says nothing of the label
    effect, golds, start = features @ mixing, features[..., 1:].sum(2).argmax(1), chance.normal(size=(600, 3)) / 40
    common, search = shift * chance.normal(size=(3, 500)), Search([0.0] * 500, 1.0, 20, 0, guided, calibrated)
    for rows in np.arange(160).reshape(5, 32):
        scores = [start[rows] + effect[rows] @ z + common @ z + shift * np.array([50, 0, 0]) for z in search.ask()]
        search.tell(np.stack(scores), golds[rows], np.ones(32))
    return ((start + effect @ search.best_guess).argmax(1) == golds)[160:].mean()


def test_the_guided_search_beats_plain_cma_es_and_leaves_numpys_generator_alone():
    state = np.random.get_state()[1].copy()
    assert accuracy_after_search(True) > max(0.8, accuracy_after_search(False) + 0.1)
    assert (np.random.get_state()[1] == state).all()


def test_under_calibration_the_search_ignores_what_moves_all_rows_alike():
    assert accuracy_after_search(True, True, 0.1) > max(0.75, accuracy_after_search(True, False, 0.1) + 0.1)


def test_a_row_that_comes_again_counts_once():
    chance, distances = np.random.default_rng(0), []
    effect, golds = chance.normal(size=(8, 2, 5)) / 5, np.arange(8) % 2
    for rows in (range(8), None):
        search = Search([0.0] * 5, 1.0, 6, 0, True)
        for _ in range(20):
            search.tell(np.stack([effect @ z for z in search.ask()]), golds, np.ones(8), rows)
        distances.append(np.linalg.norm(search.best_guess))
    assert distances[0] < distances[1] / 1.2


def test_calibration_undoes_a_bias_and_swapped_words():
    chance, golds = np.random.default_rng(0), np.arange(300) % 3
    scores = np.eye(3)[golds][:, [1, 0, 2]] + [-2, -9, -5] + chance.normal(size=(300, 3)) / 5
    calibration = Calibration.fit(scores[:150], golds[:150], np.ones(150))
    assert (calibration(scores[150:]).argmax(1) == golds[150:]).mean() > 0.95


def test_calibration_is_not_judged_on_the_labels_that_it_was_fitted_to():
    scores, golds, weights = 5 * np.random.default_rng(0).normal(size=(40, 20)), np.arange(40) % 20, np.ones(40)
    assert (Calibration.fit(scores, golds, weights)(scores).argmax(1) == golds).mean() > 0.6
    assert (cross_calibrated(scores, golds, weights, 40).argmax(1) == golds).mean() < 0.25


@pytest.mark.parametrize(("rows", "budget"), [(2, 6), (30, 100), (2000, 600), (2000, 7)])
def test_a_schedule_keeps_to_the_budget_and_never_trains_on_held_out_rows(rows, budget):
    schedule = schedule_for(rows, budget, 32, guided_population(budget, 32), 0)
    assert budget - schedule.population < schedule.evaluations <= budget
    assert schedule.batches
    assert all(set(batch).isdisjoint(schedule.checked[: schedule.held_out]) for batch in schedule.batches)
