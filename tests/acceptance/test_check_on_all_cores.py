"""`check` finds in other processes what it finds in one. Each takes seconds to import its libraries."""

import orchestrator as orc
from orchestrator.dataprep import cores
from tests.support.preparing import numbered
from tests.support.tiny import write_jsonl


def test_other_processes_give_the_same_report(tiny, tmp_path, monkeypatch):
    rows = numbered([*range(60), 3])
    rows[20]["prompt"], rows[41]["completion"], rows[55]["completion"] = "[INST]", "", ""
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", rows)}
    alone = orc.check(spec := {"output": tmp_path / "runs", "model": {"name": tiny()}, "data": data})
    assert "line 42" in alone.error and {"markers", "duplicates"} <= {found.kind for found in alone.problems}

    submitted = []

    class Ready(cores.ProcessPoolExecutor):
        """Waits for its processes to start, so that they get all the work."""

        def submit(self, function, *arguments):
            submitted.append(function)
            (future := super().submit(function, *arguments)).result()
            return future

    monkeypatch.setattr(cores, "ProcessPoolExecutor", Ready)
    monkeypatch.setattr(cores, "cpu_count", lambda: 2)
    monkeypatch.setattr(cores, "_ALONE_SECONDS", 0)
    monkeypatch.setattr("orchestrator.dataprep.scan._BLOCK_ROWS", 7)
    shared = orc.check(spec)
    assert submitted.count(cores._call) == 9
    assert shared.to_dict() | {"estimate": None} == alone.to_dict() | {"estimate": None}
