"""Every family in docs/models.md trains as the plain loop does, and as its row there says."""

import pytest

from tests.support.family_table import TABLED, assert_row_is_proven


@pytest.mark.parametrize("family", TABLED)
def test_a_family_trains_and_reloads_as_the_table_says(tiny, tmp_path, family):
    assert_row_is_proven(family, tiny(family), tmp_path)
