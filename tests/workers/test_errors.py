import errno

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from workers.errors import InputError, StoreError, as_passing_fault, lost_a_peer


def raised(action, instead=None):
    try:
        try:
            action()
        except Exception:
            if instead:
                raise instead from None
            raise
    except Exception as error:
        return error


@pytest.mark.parametrize(
    ("message", "is_peer"),
    [
        ("[/src/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer", True),
        ("Gloo connectFullMesh failed with a timeout", True),
        ("NCCL error in: NCCLUtils.cpp:77, remote process exited", True),
        ("/models/igloo-1b has no config.json", False),
        ("cannot load /data/gloo/NCCL-notes/model.safetensors", False),
    ],
)
def test_a_path_is_not_taken_for_a_lost_peer(message, is_peer):
    assert lost_a_peer(RuntimeError(message)) == is_peer


def test_a_failed_read_blames_no_trial_whatever_it_was_turned_into(tmp_path):
    read = (tmp_path / "gone").read_bytes
    assert isinstance(as_passing_fault(raised(read)), StoreError)
    assert isinstance(as_passing_fault(raised(read, KeyError("weights"))), StoreError)
    assert isinstance(as_passing_fault(raised(lambda: pq.ParquetFile(pa.BufferReader(b"PAR1")))), StoreError)
    assert str(as_passing_fault(raised(read, InputError("Ours.")))) == "Ours."
    assert as_passing_fault(raised(lambda: 1 / 0)) is None
    assert as_passing_fault(OSError(errno.ENOSPC, "No space left on device")) is None  # waiting is no help
