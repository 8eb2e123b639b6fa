"""Other processes: ranks without Ray, and plain PEFT without this project."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.support import plain, tiny


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def on_ranks(function, folder, *arguments, count=2, backend="gloo"):
    """Calls function(*arguments) on each rank of a new process group, and returns rank 0's result."""
    torch.multiprocessing.spawn(_rank, (count, backend, function, Path(folder), arguments), nprocs=count)
    return pickle.loads(Path(folder, "returned").read_bytes())


def _rank(rank, count, backend, function, folder, arguments):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
    os.environ |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    torch.distributed.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=count)
    result = function(*arguments)
    if rank == 0:
        (folder / "returned").write_bytes(pickle.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def fresh_process_loss(folder, rows, scratch):
    """Importing this project there is an error."""
    script = (
        "import runpy, sys; sys.modules.update(orchestrator=None, workers=None); sys.argv.pop(0);"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    data = tiny.write_jsonl(Path(scratch, "held-out.jsonl"), rows)
    command = [sys.executable, "-c", script, plain.__file__, str(folder), data]
    return float(subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True, check=True).stdout)
