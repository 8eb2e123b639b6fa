import numpy as np
import pytest

from orchestrator.dataprep.prompts import Prompts
from orchestrator.dataprep.split import hold_out
from workers.errors import InputError
from workers.sections import Data


def held_out_of(groups, **settings):
    prompts, none = Prompts(groups, np.ones_like(groups)), np.zeros(len(groups), bool)
    return hold_out(Data(train="a.csv", **settings), prompts, groups, ~none, none)


@pytest.mark.parametrize(("fraction", "rows"), [(0.001, 3), (0.2, 6), (0.999, 27)])
def test_whole_prompts_are_held_out_and_each_side_gets_one(fraction, rows):
    groups = np.arange(30) // 3
    mask = held_out_of(groups, eval_fraction=fraction)
    assert mask.sum() == rows and not set(groups[mask]) & set(groups[~mask])


def test_a_single_prompt_cannot_be_split():
    with pytest.raises(InputError, match="only one distinct prompt"):
        held_out_of(np.zeros(5, np.int64))
