"""A few of the families in docs/models.md. The acceptance tests have them all."""

import pytest

from tests.support.family_table import TABLED, default_cells, table_rows


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss"])
def test_a_family_trains_and_reloads_as_the_table_says(tiny, tmp_path, family):
    assert table_rows()[family].startswith(f"| {' | '.join(default_cells(family, tiny(family), tmp_path))} |")


def test_the_table_has_no_row_that_is_not_tested():
    assert list(table_rows()) == TABLED
