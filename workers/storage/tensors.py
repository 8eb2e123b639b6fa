"""Tensors in safetensors shards, since Arrow uploads a file in at most 10,000 parts of 10 MiB."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

MAX_SHARD_BYTES = 50 * 10**9  # as in transformers, which shards a model's own weights


def save_shards(tensors: dict[str, Tensor], path: Path) -> None:
    """Writes `NAME.safetensors`, and what does not fit there as `NAME-00002.safetensors` and so on."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > MAX_SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    for number, shard in enumerate(shards, 1):
        save_file(shard, path if number == 1 else path.with_stem(f"{path.stem}-{number:05d}"))


def load_shards(path: Path) -> dict[str, Tensor]:
    files = [path, *sorted(path.parent.glob(f"{path.stem}-*{path.suffix}"))]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
