"""Times the workers' loop against a plain padded transformers + PEFT loop, in one process.

Both train the same random Llama on the same examples, taking turns step by step. Needs neither Ray, MLflow
nor downloads. From the project's root:

    python -m benchmarks.loop
"""

import argparse
import tempfile
import time
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

from workers.data.example import Example, TokenSequence
from workers.engine import ENGINES
from workers.model.load import choose_dtype
from workers.model.probe import choose_route
from workers.model.weights import Base
from workers.objectives import OBJECTIVES
from workers.ranks import Ranks
from workers.spec import Spec
from workers.step import Stepper
from workers.worker import AUTO_BUDGET

# The sizes of SmolLM2-135M.
SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
LR = 2e-4


def random_examples(count: int, longest: int, random: np.random.Generator) -> list[Example]:
    """Lengths are uniform from an eighth of `longest` up, and the last third of each is trained."""
    examples = []
    for length in random.integers(longest // 8, longest, count, endpoint=True):
        weights = [float(index >= 2 * length // 3) for index in range(length)]
        examples.append(Example((TokenSequence.of(random.integers(49152, size=length).tolist(), weights),)))
    return examples


def our_stepper(folder: str, device: torch.device, longest: int) -> Stepper:
    spec = Spec.model_validate(
        {"name": "b", "output": folder, "model": {"name": folder}, "data": {"train": "-"}}
    )
    dtype, engine_class = choose_dtype(spec.model, device), ENGINES["ddp"]
    ranks = Ranks(engine_class.make_accelerator(device.type == "cuda", dtype), 1)
    engine = engine_class(ranks, Base(spec, dtype).lend(spec, None), spec.train, dtype, None)
    route, _ = choose_route(engine, "auto", longest)
    return Stepper(engine, OBJECTIVES["sft"](), route, AUTO_BUDGET[device.type])


class PlainLoop:
    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        torch.manual_seed(0)
        config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        self.model: Any = get_peft_model(base, config).to(device).train()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=LR, weight_decay=0)
        self.device, self.dtype = device, dtype

    def step(self, examples: list[Example]) -> float:
        sequences = [example.sequences[0] for example in examples]
        ids = pad_sequence([torch.tensor(one.ids).long() for one in sequences], True, -1).to(self.device)
        weights = pad_sequence([torch.tensor(one.weights) for one in sequences], True).to(self.device)
        labels = ids.masked_fill(weights == 0, -100)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.model(ids.clamp(min=0), attention_mask=ids >= 0, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.detach())  # waits for the device


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30 if device.type == "cuda" else 5)
    parser.add_argument("--batch-size", type=int, default=32 if device.type == "cuda" else 8)
    parser.add_argument("--longest", type=int, default=1024 if device.type == "cuda" else 128)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(LlamaConfig(**SIZES)).save_pretrained(folder)
        ours = our_stepper(folder, device, options.longest)
        plain = PlainLoop(folder, device, ours.engine.dtype)
        loops = {"ours": lambda examples: ours.train(examples, LR, 0)[0], "plain": plain.step}
        random, tokens = np.random.default_rng(0), 0
        seconds, losses = dict.fromkeys(loops, 0.0), dict.fromkeys(loops, 0.0)
        for step in range(options.steps + 1):
            examples, timed = random_examples(options.batch_size, options.longest, random), step > 0
            tokens += timed * sum(len(example) for example in examples)
            for name, loop in loops.items():
                started = time.perf_counter()
                losses[name] = loop(examples)
                seconds[name] += timed * (time.perf_counter() - started)

    print(
        f"{device.type}, {ours.engine.dtype}, {options.steps} steps after one to warm up, {tokens:,} tokens"
    )
    for name in loops:
        print(f"{name:<6}{tokens / seconds[name]:>10,.0f} tokens/s   last loss {losses[name]:.5f}")
    print(f"ratio {seconds['plain'] / seconds['ours']:>10.2f}")


if __name__ == "__main__":
    main()
