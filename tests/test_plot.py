import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from known_fronts import BOUNDS, evaluate_quadratics

import szmod


@pytest.fixture(autouse=True)
def render_figures():
    """Renders every figure after the test, to detect errors that occur only at draw time."""
    plt.switch_backend("agg")
    yield
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


def test_front_scatters_two_objectives():
    points = np.array([[0, 1.0], [0.5, 0.2]])
    ax = szmod.plot.front(
        points, names=["$ per kg^^ in $", "mass"], label="szmod", reference=points
    )
    assert np.array_equal(ax.collections[0].get_offsets(), points)
    assert ax.get_ylabel() == "mass"
    assert szmod.plot.front(points + 1, ax=ax) is ax


def test_front_uses_3d_or_parallel_axes_above_two_objectives():
    assert szmod.plot.front(np.eye(3)).get_zlabel() == "f2"
    lines = szmod.plot.front([[1, 20, 3, 4], [2, 10, 3, 8]]).collections[-1].get_segments()
    assert [line[:, 1].tolist() for line in lines] == [[0, 1, 0, 0], [1, 0, 0, 1]]


def test_second_front_reuses_parallel_axes():
    ax = szmod.plot.front([[0, 0, 0, 0], [2, 2, 2, 2]], label="_first")
    szmod.plot.front([[1, 1, 1, 4]], label="second", ax=ax)
    assert ax.collections[-1].get_segments()[0][:, 1].tolist() == [0.5, 0.5, 0.5, 2]
    assert (ax.get_ylim()[1] > 2, len(ax.get_legend().get_texts())) == (True, 2)


def test_convergence_plots_relative_hypervolume():
    front = szmod.pareto_front(evaluate_quadratics, bounds=BOUNDS, max_evals=900, seed=0)
    evaluations, volumes = szmod.plot.convergence(front).lines[0].get_data()
    assert (evaluations[-1], volumes[-1]) == (900, 1)
    assert volumes[0] < 0.9


@pytest.mark.parametrize("runs", [None, 2])
def test_convergence_and_weights_plot_result_history(runs):
    x0 = np.arange(6.0).reshape((2, 3) if runs else 6)
    result = szmod.minimize(evaluate_quadratics, x0, lr=0.1, steps=9, runs=runs)
    for plot_history, field in [(szmod.plot.convergence, "fun"), (szmod.plot.weights, "weights")]:
        expected = getattr(result.history, field).reshape(-1, 9, 2)[-1, :, -1]
        assert np.array_equal(plot_history(result).lines[-1].get_ydata(), expected)


def test_plots_reject_invalid_arguments():
    with pytest.raises(ValueError, match="names must list 3"):
        szmod.plot.front(np.eye(3), names=["a"])
    with pytest.raises(ValueError, match="ax must have projection=None"):
        szmod.plot.front(np.eye(2), ax=szmod.plot.front(np.eye(3)))
    with pytest.raises(TypeError, match="a Result of minimize"):
        szmod.plot.weights(np.eye(2))
