"""A sweep over β with TRL's DPOTrainer, as a whole command. None of this uses the project's code.

python -m benchmarks.dpo_peer FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from peft import PeftModel

from benchmarks.peers import Setting, adapted, padder

Pair = dict[str, list[int]]  # prompt_ids, chosen_ids and rejected_ids


def trl_trainer(
    model: PeftModel, pairs: Any, held_out: Any, batch_size: int, setting: Setting, **options: Any
) -> Any:
    """Sets up one epoch in order, with AdamW at a constant learning rate. `options` go to DPOConfig."""
    from datasets import Dataset, disable_progress_bars
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    disable_progress_bars()
    config = DPOConfig(
        per_device_train_batch_size=setting.micro_batch,
        per_device_eval_batch_size=setting.micro_batch,
        gradient_accumulation_steps=batch_size // setting.micro_batch,
        activation_checkpointing=setting.checkpointing,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_length=None,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    train, evaluated = (
        Dataset.from_list(rows) if isinstance(rows, list) else rows for rows in (pairs, held_out)
    )
    return OnTokens(
        model, args=config, train_dataset=train, eval_dataset=evaluated or None, processing_class=padder()
    )


def sweep(task: dict[str, Any], folder: Path) -> dict[float, float]:
    """Returns each β's held-out loss. The pairs are on disk, so TRL computes reference logprobs once."""
    from datasets import Dataset, load_from_disk

    for name in ("train", "eval"):
        Dataset.from_list(task[name]).save_to_disk(folder / name)
    losses = {}
    for beta in task["betas"]:
        with tempfile.TemporaryDirectory() as scratch:
            trainer = trl_trainer(
                adapted(task["model"], False),
                load_from_disk(folder / "train"),
                load_from_disk(folder / "eval"),
                task["batch_size"],
                Setting(**task["setting"]),
                output_dir=scratch,
                learning_rate=task["lr"],
                beta=beta,
                precompute_ref_log_probs=True,
            )
            trainer.train()
            losses[beta] = trainer.evaluate()["eval_loss"]
    if len(list((folder / "train").glob("cache-*.arrow"))) != 1:
        raise SystemExit(
            "TRL computed its reference logprobs more than once, which would flatter the other side."
        )
    return losses


if __name__ == "__main__":
    place = Path(sys.argv[1])
    found = sweep(json.loads((place / "task.json").read_text()), place / "trl")
    (place / "losses.json").write_text(json.dumps(found))
