"""SentencePiece's trainer as a script: it takes a file of options, reads sentences and prints the model.

The trainer has a process of its own because it cannot be interrupted, logs from C++, and aborts on some
faults. This imports nothing of this project, so it starts at once.
"""

import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from sentencepiece import SentencePieceNormalizer, SentencePieceTrainer, sentencepiece_model_pb2


def _sentences() -> Iterator[str]:
    """Reads sentences. A tab, which no piece crosses, keeps the trainer from stripping a final line end."""
    for line in sys.stdin.buffer:
        sentence = json.loads(line)
        yield sentence + "\t" if sentence.endswith(("\r", "\n")) else sentence


def main() -> None:
    options = json.loads(Path(sys.argv[1]).read_bytes())
    options["normalizer"] = SentencePieceNormalizer(**options["normalizer"])
    denormalizer = SentencePieceNormalizer(**options.pop("denormalizer"))
    written = io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=_sentences(), model_writer=written, **options)
    model = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())
    model.denormalizer_spec.ParseFromString(denormalizer.serialized_normalizer_spec())
    sys.stdout.buffer.write(model.SerializeToString())


if __name__ == "__main__":
    main()
