"""The keys of TRL's `GRPOConfig`, which Axolotl has under `trl`."""

from orchestrator.preflight.importing.config import Config, as_number
from orchestrator.preflight.importing.draft import Draft


def read_grpo(draft: Draft, config: Config) -> float:
    """Sets the objective, and returns the number of rollouts for a prompt."""
    draft.set("objective.num_generations", rollouts := config.count("num_generations", 8))
    draft.set("objective.generation.temperature", config.number("temperature", 1.0))
    draft.set("objective.generation.max_new_tokens", config.number("max_completion_length", 512))
    names, weights = config.texts("reward_funcs"), [*map(as_number, config.texts("reward_weights"))]
    if weights and (len(weights) != len(names) or None in weights):
        config.refuse("reward_weights", "must have a number for each of reward_funcs. Correct it")
    if not names:
        config.refuse("reward_funcs", "is missing. Name each function, as in rewards.correct")
    rewards = []
    for name, weight in zip(names, weights or [1] * len(names), strict=False):
        module, _, function = name.rpartition(".")
        if not (file := module and draft.find(f"{module.replace('.', '/')}.py")):
            fix = "Put the function in a file such as rewards.py, and name it as rewards.correct"
            config.refuse("reward_funcs", f"has {name}, which is in no Python file that was found. {fix}")
        rewards.append({"function": f"{file}:{function}", "weight": weight})
    draft.set("objective.rewards", rewards)
    draft.note(
        "A reward gets `prompts` and `completions` as text here, never as lists of messages. Check yours."
    )
    return rollouts
