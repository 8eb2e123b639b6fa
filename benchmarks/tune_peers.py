"""The two usual ways to sweep with TRL, each as a whole command. It reads a task and writes the losses.

python -m benchmarks.tune_peers {tune,sequential} FOLDER
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Task = dict[str, Any]


def train(
    task: Task, r: int, lr: float, every: int, on_eval: Callable[[int, float], None], own_loss: bool = False
) -> None:
    """`own_loss` puts the model's loss function in the place of TRL's."""
    from transformers import TrainerCallback

    from benchmarks.peers import Setting, adapted, trl_trainer

    # Sorted, so that batches need little padding.
    held_out = sorted(task["eval"], key=lambda row: len(row["input_ids"]))
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trl_trainer(
            adapted(task["model"], False, r),
            task["train"],
            held_out,
            task["batch_size"],
            Setting(**task["setting"]),
            output_dir=scratch,
            learning_rate=lr,
            eval_strategy="steps",
            eval_steps=every,
        )
        if own_loss:
            trainer.compute_loss_func = lambda outputs, labels, **counts: trainer.model.loss_function(
                outputs.logits, labels, outputs.logits.shape[-1], **counts
            )
        # TRL's own figure is a mean over batches. Ours is over tokens, so that is what is compared.
        predict, sums = trainer.prediction_step, []

        def weighed(model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
            count = int((inputs["labels"] != -100).sum())
            result = predict(model, inputs, *arguments, **options)
            sums.append((float(result[0]) * count, count))
            return result

        class Callback(TrainerCallback):  # type: ignore[misc]
            def on_evaluate(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
                total, count = map(sum, zip(*sums, strict=True))
                sums.clear()
                on_eval(state.global_step, total / count)

        trainer.prediction_step = weighed
        trainer.add_callback(Callback())
        trainer.train()


def sequential(task: Task, folder: Path) -> None:
    """Trains each configuration to its end, where it is evaluated once."""
    for r, lr in task["configurations"]:
        train(task, r, lr, task["steps"], lambda step, loss, r=r, lr=lr: _record(folder, r, lr, step, loss))  # type: ignore[misc]


def tuned(task: Task, folder: Path) -> None:
    """Runs a TorchTrainer for each trial, whose reports reach Tune's ASHA through Ray's own callback."""
    import ray.train
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback
    from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler

    from orchestrator.cluster import connection as cluster
    from orchestrator.cluster.worker_group import LoopbackConfig

    steps = task["steps"]

    class SameRungs(FIFOScheduler):
        """Our rungs: at 25% of training among trials of one LoRA rank, and at 50% among all."""

        def __init__(self) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self.brackets: dict[tuple[int, int], ASHAScheduler] = {}

        def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
            (r, lr), step = trial.config["configuration"], result["step"]
            _record(folder, r, lr, step, result["loss"])
            if step not in (steps // 4, steps // 2):
                return TrialScheduler.CONTINUE
            asha = ASHAScheduler("rung", "loss", "min", max_t=2, grace_period=1, reduction_factor=2)
            asha = self.brackets.setdefault((step, r if step == steps // 4 else 0), asha)
            asha.on_trial_add(tune_controller, trial)
            return asha.on_trial_result(tune_controller, trial, {"rung": 1, "loss": result["loss"]})

    def on_worker(config: dict[str, Any]) -> None:
        import torch

        torch.set_num_threads(task["threads"])
        r, lr = config["configuration"]
        train(task, r, lr, steps // 4, lambda step, loss: ray.train.report({"step": step, "loss": loss}))

    def trial(config: dict[str, Any]) -> None:
        _free_stopped_trials()
        TorchTrainer(
            on_worker,
            train_loop_config=config,
            torch_config=LoopbackConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=1, resources_per_worker={"CPU": task["threads"]}
            ),
            run_config=ray.train.RunConfig(
                name=tune.get_context().get_trial_id(),
                storage_path=str(folder / "train"),
                callbacks=[TuneReportCallback()],  # type: ignore[list-item]
            ),
        ).fit()

    # The same private cluster as ours, whose spare CPU is for the trial's own process.
    with cluster.connect("local"):
        results = tune.Tuner(
            trial,
            param_space={"configuration": tune.grid_search(task["configurations"])},
            tune_config=tune.TuneConfig(scheduler=SameRungs(), max_concurrent_trials=1),
            run_config=tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]


def _free_stopped_trials() -> None:
    """A stopped trainer's CPUs stay reserved, since Ray's own cleaner needs the dashboard to find them."""
    import ray
    from ray.util.placement_group import PlacementGroup

    own = ray.get_runtime_context().get_placement_group_id()
    for name, group in ray.util.placement_group_table().items():
        if name != own and group["state"] == "CREATED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))


def _record(folder: Path, r: int, lr: float, step: int, loss: float) -> None:
    with (folder / "losses.jsonl").open("a") as file:
        print(json.dumps([r, lr, step, loss]), file=file)


if __name__ == "__main__":
    way, place = sys.argv[1], Path(sys.argv[2])
    (place / way).mkdir()
    {"tune": tuned, "sequential": sequential}[way](json.loads((place / "task.json").read_text()), place / way)
