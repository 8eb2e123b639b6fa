import os
from pathlib import Path

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.acceptance)


@pytest.fixture
def public():
    if not (folder := os.environ.get("PUBLIC_DATA")):
        pytest.skip("set PUBLIC_DATA to the folder of public data sets")
    return Path(folder).absolute()
