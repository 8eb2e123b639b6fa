"""Asks the trained model and the exported file the same prompts, and scores both."""

import gc
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from orchestrator.inference.evaluation import with_fp32_fallback
from orchestrator.inference.gguf.prompting import Prompting
from orchestrator.inference.gguf.questions import Questions
from orchestrator.inference.gguf.server import LlamaServer, serving
from orchestrator.inference.reports.gguf import Answers, ChangedAnswer, GgufCheck, GgufScore
from orchestrator.inference.scoring import interval
from orchestrator.reporting.few_rows import distinct_prompts
from orchestrator.reporting.progress import counter
from orchestrator.sweep.bootstrap import bootstrap
from workers.engine.ranks import Ranks
from workers.generation.completions import Completion
from workers.generation.generator import Generator
from workers.metrics.classification import ACCURACY
from workers.runtime.in_process import in_process_runner
from workers.spec import Spec

_ROWS_AT_ONCE = 32


def compare_answers(questions: Questions, server: Path, file: Path, prompting: Prompting) -> GgufCheck:
    """The two models are in memory one after the other."""
    generator, grammar = Generator(questions.spec, labels=questions.labels), prompting.grammar
    ranks, trained = with_fp32_fallback(
        questions.spec, {}, lambda spec, _: _ask_trained(questions, spec, generator)
    )
    gc.collect()  # the model's hooks hold it in a cycle
    torch.cuda.empty_cache()
    with serving(server, file, prompting.context) as llama:
        prompts = _tokenize(llama, questions, generator, prompting.added_bos)
        free = _ask_file(llama, prompts, generator, prompting.max_new_tokens, "")
        constrained = (
            _ask_file(llama, prompts, generator, prompting.max_new_tokens, grammar) if grammar else None
        )

    def beside_trained(completions: list[Completion]) -> Answers:
        return _paired(trained, _scored(questions, generator, ranks, completions), questions.score_names)

    same = sum(found == wanted for found, wanted in zip(prompts, questions.prompts, strict=True))
    return GgufCheck(
        questions.rows, same, beside_trained(free), beside_trained(constrained) if constrained else None
    )


def _ask_trained(questions: Questions, spec: Spec, generator: Generator) -> tuple[Ranks, pa.Table]:
    examples, completions = questions.examples, []
    with counter("Asking the trained model", len(examples)) as advance:
        longest = max(len(sequence) for example in examples for sequence in example.sequences)
        runner = in_process_runner(spec, longest, None)
        for start in range(0, len(examples), _ROWS_AT_ONCE):
            batch = examples[start : start + _ROWS_AT_ONCE]
            completions += generator.generate(runner, batch, spec.eval.generation.max_new_tokens)
            advance(len(batch))
    return runner.ranks, _scored(questions, generator, runner.ranks, completions)


def _tokenize(
    llama: LlamaServer, questions: Questions, generator: Generator, added_bos: list[int]
) -> list[list[int]]:
    """Makes each prompt's tokens with the file's own template and tokenizer."""
    prompts = []
    for request, ids in zip(questions.requests, questions.prompts, strict=True):
        if request:
            text = llama.apply_template(request.messages, request.tools)
        else:
            text = generator.tokenizer.decode(ids[1:] if ids[:1] == added_bos else ids)
        prompts.append(llama.tokenize(text))
    return prompts


def _ask_file(
    llama: LlamaServer, prompts: list[list[int]], generator: Generator, limit: int, grammar: str
) -> list[Completion]:
    replies, completions = generator.replies, []
    with counter(f"Asking the GGUF file{' with its grammar' if grammar else ''}", len(prompts)) as advance:
        for prompt in prompts:
            ids = llama.complete(prompt, limit, replies.stop_ids[0], grammar)
            completions.append(Completion(prompt, (), ids, replies.text(ids)))
            advance(1)
    return completions


def _scored(
    questions: Questions, generator: Generator, ranks: Ranks, completions: list[Completion]
) -> pa.Table:
    examples = questions.examples
    texts: dict[str, list[Any]] = {
        "prompt": [example.prompt for example in examples],
        "reference": [example.reply for example in examples],
        "answer": [done.text.strip() if questions.labels else done.text for done in completions],
    }
    if questions.labels:
        texts[ACCURACY] = [
            float(row.reply == answer) for row, answer in zip(examples, texts["answer"], strict=True)
        ]
    return pa.table(texts | generator.score(ranks, examples, completions))


def _paired(trained: pa.Table, exported: pa.Table, names: list[str]) -> Answers:
    texts = zip(
        *(column.to_pylist() for column in (trained["prompt"], trained["answer"], exported["answer"])),
        strict=True,
    )
    changed = [ChangedAnswer(prompt, before, after) for prompt, before, after in texts if before != after]
    scores = {}
    for name in names:
        before, after = bootstrap([trained, exported], name).T
        prompts = distinct_prompts(trained, name)
        scores[name] = GgufScore(*(interval(found, prompts) for found in (before, after, after - before)))
    return Answers(1 - len(changed) / len(trained), scores, changed)
