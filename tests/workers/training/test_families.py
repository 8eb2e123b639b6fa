"""One of the families in docs/models.md. The acceptance tests have them all."""

import pytest

from tests.support.family_table import TABLED, assert_row_is_proven, table_rows


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe"])
def test_a_family_trains_and_reloads_as_the_table_says(tiny, tmp_path, family):
    assert_row_is_proven(family, tiny(family), tmp_path)


def test_the_table_has_no_row_that_is_not_tested():
    assert list(table_rows()) == TABLED
