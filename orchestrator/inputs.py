"""Opens and checks everything a job needs but the weights, before any cluster starts."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from workers.data.encode import Encoder, Kept
from workers.data.sources import Source
from workers.errors import InputError
from workers.judge import Judge
from workers.model.files import context_length, find_commit, load_config, load_tokenizer, load_vocabulary
from workers.spec import Spec

_ROWS_TO_TRY = 100


@dataclass(frozen=True)
class Inputs:
    spec: Spec  # with model.revision pinned to the commit
    tokenizer: Any
    encoder: Encoder


def open_inputs(spec: Spec, commit: str | None = None) -> Inputs:
    spec = spec.with_params({"model.revision": commit or find_commit(spec.model)})
    config, tokenizer = load_config(spec.model), load_tokenizer(spec.model)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    if spec.model.tokenizer and vocabulary and len(tokenizer) > vocabulary:  # noqa: SIM102
        if set(range(vocabulary, len(tokenizer))) - set(load_vocabulary(spec.model).trained):
            raise InputError(
                f"model.tokenizer has {len(tokenizer)} tokens, but the model has {vocabulary}. "
                "Name one that fits, or list the added ones in model.special_tokens."
            )
    return Inputs(spec, tokenizer, Encoder(tokenizer, spec.data, context_length(config), spec.task))


def check_early(inputs: Inputs, sources: list[Source]) -> None:
    """Finds the usual mistakes now, which would otherwise surface only after start-up."""
    spec, fates = inputs.spec, []
    if spec.data.max_rows is None:  # a row outside the sample is no error
        fates = [inputs.encoder.encode(sources[0], one) for one in islice(sources[0].records(), _ROWS_TO_TRY)]
    check_settings(spec)
    if spec.task == "grpo":
        built_in = [
            one for one in (spec.objective.rewards if spec.data.eval else spec.metrics) if not one.function
        ]
        Judge(built_in).check([fate.example for fate in fates if isinstance(fate, Kept)])


def check_settings(spec: Spec) -> None:
    """Those that only the model's modules, or the user's code, can show to be wrong."""
    from workers.model.embeddings import check_trainable
    from workers.model.load import load_skeleton
    from workers.model.targets import check_quantizable, resolve_targets

    Judge(spec.metrics)
    skeleton, vocabulary = load_skeleton(spec.model), load_vocabulary(spec.model)
    variants = [spec]
    for key in ("lora.targets", "lora.modules_to_save"):
        if spec.sweep and key in spec.sweep.space:
            variants += [spec.with_params({key: value}) for value in spec.sweep.choices(key) or []]
    for variant in variants:
        check_trainable(skeleton, variant, vocabulary)
        if variant.lora and not spec.model.adapter:
            resolve_targets(skeleton, variant.lora)
        if variant.lora and spec.model.quantization:
            check_quantizable(skeleton, variant.lora)
