"""The selection of points from a Pareto archive."""

import numpy as np
import pytest

from szmod._solvers.pareto.archive import select_representatives, thin_on_grid


@pytest.mark.parametrize("select_points", [select_representatives, thin_on_grid])
def test_thinning_spaces_points_evenly_and_keeps_endpoints(select_points):
    positions = np.linspace(0, 1, 1500) ** 3
    selected = np.sort(positions[select_points(np.column_stack([positions, 1 - positions]), 50)])
    assert (selected[0], selected[-1]) == (0, 1)
    assert len(selected) <= 52
    assert np.diff(selected).max() < 0.05
