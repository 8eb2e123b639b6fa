"""The work that every contender is given: a model, and examples as token ids with their weights."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workers.data.example import Example, TokenSequence
from workers.data.readers import read
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder, Kept
from workers.model.pretrained import load_tokenizer
from workers.sections import Columns
from workers.spec import Spec

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMOL_SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOL_SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_1B_SIZES = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_1B_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}


@dataclass(frozen=True)
class Work:
    model: str
    examples: list[Example]
    batch_size: int
    use_gpu: bool
    lr: float = 2e-4

    @property
    def steps(self) -> int:
        return len(self.examples) // self.batch_size

    def batch(self, step: int) -> list[Example]:
        return self.examples[step * self.batch_size : (step + 1) * self.batch_size]


def make_spec(model: str, output: str, settings: dict[str, Any]) -> Spec:
    tree = {"name": "benchmark", "output": output, "model": {"name": model}, "data": {"train": "-"}}
    return Spec.model_validate(tree).with_params(settings)


def existing(file: Path) -> Path:
    if not file.is_file():
        raise SystemExit(f"{file} is missing. docs/performance.md says what --data must hold.")
    return file


def public_examples(
    model: str, file: Path, columns: tuple[str, str], count: int | None, system: str | None = None
) -> list[Example]:
    """Tokenizes a seeded sample, or all rows in order, as a run would."""
    spec = make_spec(model, "-", {"data.system": system})
    encoder = Encoder(load_tokenizer(spec.model), spec.data, None)
    source = Source(str(existing(file)), Columns(prompt=columns[0], completion=columns[1]), (), False)
    records = list(read(source.path))
    if count:
        records = random.Random(0).sample(records, count)
    encoded = [encoder.encode(source, record) for record in records]
    return [row.example for row in encoded if isinstance(row, Kept)]


def random_model(folder: Path, large: bool) -> str:
    """Saves a Llama of 1B parameters, or of SmolLM2-135M's size."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(**(_1B_SIZES if large else _SMOL_SIZES), tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def random_examples(count: int, longest: int, prefix_length: int) -> list[Example]:
    """Draws a shared prefix, then `longest` / 8 to `longest` tokens each, with the last third trained."""
    draw = np.random.default_rng(0)
    prefix, examples = draw.integers(_SMOL_SIZES["vocab_size"], size=prefix_length).tolist(), []
    for length in draw.integers(longest // 8, longest, count, endpoint=True):
        ids = prefix + draw.integers(_SMOL_SIZES["vocab_size"], size=length).tolist()
        weights = [float(index >= prefix_length + 2 * length // 3) for index in range(len(ids))]
        examples.append(Example((TokenSequence.of(ids, weights),)))
    return examples
