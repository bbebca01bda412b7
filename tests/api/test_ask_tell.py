from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from known_fronts import BOUNDS, are_results_equal, evaluate_quadratics

import szmod

FRONT_OPTIONS = {"bounds": BOUNDS, "max_evals": 500, "seed": 4}


def test_tell_in_any_order_matches_pareto_front():
    def constraint(x):
        return x[0] - 0.7

    search, rng, jobs = szmod.AskTell(**FRONT_OPTIONS), np.random.default_rng(0), []
    while not search.done:
        jobs += zip(*search.ask(3), strict=True)
        point_id, x = jobs.pop(rng.integers(len(jobs)))
        search.tell(point_id, evaluate_quadratics(x), constraint(x))
        if point_id % 50 == 0:
            search.result()
    assert are_results_equal(
        search.result(),
        szmod.pareto_front(evaluate_quadratics, constraints=constraint, **FRONT_OPTIONS),
    )
    assert len(search.ask()[0]) == 0


def test_ask_tell_with_x0_matches_minimize():
    search = szmod.AskTell([3, 0, -1], preference=[1, 4], seed=0)
    while not search.done:
        ids, points = search.ask()
        search.tell(ids[::-1], evaluate_quadratics(points)[::-1])
    assert are_results_equal(
        search.result(), szmod.minimize(evaluate_quadratics, [3, 0, -1], preference=[1, 4], seed=0)
    )


def test_ask_and_tell_on_separate_instances_match_pareto_front(tmp_path):
    def open_search():
        return szmod.AskTell(**FRONT_OPTIONS | {"max_evals": 120}, checkpoint=tmp_path / "run")

    while not open_search().done:
        ids, points = open_search().ask(20)
        open_search().tell(ids, evaluate_quadratics(points))
    assert are_results_equal(
        open_search().result(),
        szmod.pareto_front(evaluate_quadratics, **FRONT_OPTIONS | {"max_evals": 120}),
    )


def test_concurrent_tell_preserves_results(tmp_path):
    coordinator, *workers = (
        szmod.AskTell(**FRONT_OPTIONS, checkpoint=tmp_path / "run") for _ in range(5)
    )
    ids, points = coordinator.ask()
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda i: workers[i % 4].tell(ids[i], evaluate_quadratics(points[i])),
                range(len(ids)),
            )
        )
    assert coordinator.result().nfev == len(ids)
    assert coordinator.ask()[0][0] == len(ids)


def test_ids_keep_their_points_when_replay_diverges(tmp_path, monkeypatch):
    search = szmod.AskTell(**FRONT_OPTIONS, checkpoint=tmp_path / "run")
    ids, points = search.ask()
    search.tell(ids[:5], evaluate_quadratics(points[:5]))
    monkeypatch.setattr("szmod._solvers.pareto.solver.INITIAL_SAMPLE_SIZE", 40)
    search = szmod.AskTell(**FRONT_OPTIONS, checkpoint=tmp_path / "run")
    assert np.array_equal(search.ask()[1], points[5:])
    search.tell(ids[5:], evaluate_quadratics(points[5:]))
    assert np.array_equal(search.result().F.min(0), evaluate_quadratics(points).min(0))
    assert np.array_equal(search.result().F, evaluate_quadratics(search.result().X))


def test_search_continues_after_keyboard_interrupt_in_tell(monkeypatch):
    search = szmod.AskTell(**FRONT_OPTIONS)
    ids, points = search.ask()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "szmod._differences.box_basis.get_first_distances", Mock(side_effect=KeyboardInterrupt)
        )
        search.tell(ids, evaluate_quadratics(points))
    assert not search.done
    assert search.ask()[0][0] == search.result().nfev == len(ids)


def test_tell_counts_scalar_nan_row_as_failure():
    search = szmod.AskTell(**FRONT_OPTIONS)
    ids, points = search.ask(3)
    search.tell(ids, [np.nan, *evaluate_quadratics(points[1:])], [np.nan, [0.0, -1], [0.0, -1]])
    assert (search.result().nfev, search.result().failures) == (3, 1)


def test_ask_again_returns_only_pending_points():
    search = szmod.AskTell(**FRONT_OPTIONS)
    ids, points = search.ask()
    search.tell(ids[1], np.nan)
    search.tell(ids[2:-1], evaluate_quadratics(points[2:-1]))
    assert len(search.ask()[0]) == 0
    assert search.ask(again=True)[0].tolist() == [ids[0], ids[-1]]
    assert np.array_equal(search.ask(again=True)[1], points[[0, -1]])
    assert (search.result().nfev, search.result().failures) == (len(ids) - 2, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 0], np.ones((2, 2))), "id 0 is not pending"),
        ((999, [1, 2]), "id 999 is not pending"),
        (([1, 1], np.ones((2, 2))), "must not repeat"),
        ((1.0, [1, 2]), "ids must be integers"),
        (([1, 2, 3], np.ones((2, 3))), "a row for each of the 3 ids"),
        (([[1], [2, 3]], np.ones((2, 2))), "ids must be integers"),
        (([], np.ones((2, 2))), "a row for each of the 0 ids"),
        ((1, np.ones(1025)), "of 1 to 1024 numbers"),
        ((1, [1, 2, 3]), "must give 2 objectives and 0 constraints"),
        ((1, [1, 2], [0]), "must give 2 objectives and 0 constraints"),
    ],
)
def test_invalid_tell_leaves_state_unchanged(arguments, message):
    search = szmod.AskTell(**FRONT_OPTIONS)
    search.tell(0, evaluate_quadratics(search.ask()[1][0]))
    with pytest.raises((TypeError, ValueError), match=message):
        search.tell(*arguments)
    assert search.result().nfev == 1
    assert search.ask(again=True)[0].tolist() == list(range(1, 32))
