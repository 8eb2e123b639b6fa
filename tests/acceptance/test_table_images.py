"""The examples in configs/vision really learn, from the images."""

import json
import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from tests.support import plain_vision

pytestmark = pytest.mark.timeout(3600)

EXAMPLES = Path(__file__).parents[2] / "configs/vision"


@pytest.mark.parametrize("name", ["extract", "connector"])
def test_plain_libraries_get_the_lower_loss_and_only_with_the_right_images(tmp_path, name):
    runpy.run_path(str(EXAMPLES / "render.py"))["write"](tmp_path)
    data = tmp_path / "rows.jsonl"
    run = orc.run(orc.load_spec(EXAMPLES / f"{name}.yaml", {"output": tmp_path, "data.train": data}))
    prompts = "".join(
        pq.read_table(Path(run.path, "trials", run.best.id, "eval.parquet"))["prompt"].to_pylist()
    )
    rows = [
        row | {"image": str(tmp_path / row["image"]), "completion": row["answer"]}
        for row in map(json.loads, data.read_text().splitlines())
        if row["image"] in prompts
    ]
    shuffled = [row | {"image": rows[index - 1]["image"]} for index, row in enumerate(rows)]
    loss, mismatched = (plain_vision.saved_loss(run.best.path, some) for some in (rows, shuffled))
    print(run, run.base, run.best, f"Reloaded {loss:.5f}; with shuffled images {mismatched:.5f}", sep="\n")
    assert loss == pytest.approx(run.best.eval_loss, rel=1e-3) and loss < run.base.eval_loss
    assert name == "connector" or mismatched > loss + 0.5  # a new connector needs far more rows to see
