"""Turns a merged model's folder into a GGUF file, with llama.cpp's converter and quantizer."""

import re
import sys
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from orchestrator.inference.gguf.tools import CONVERTER, QUANTIZER, Tools, run_to_end
from orchestrator.inference.merged.original import read_json, write_json
from workers.errors import InputError

NEWER_OR_MERGE = "Try a newer llama.cpp, or export with --merge for another engine."
_FALLBACKS = re.compile(r"(\d+) of (\d+) tensor\(s\) required fallback")


def check_architecture(tools: Tools, config: PreTrainedConfig) -> None:
    """Asks the converter what it knows, which also shows that it runs, before any weight is read."""
    fix = "It needs the rest of llama.cpp's source beside it, or else: pip install gguf"
    known = _run_converter(tools, ["--print-supported-models"], fix).split()
    names = [*(config.architectures or []), *(config.get_text_config().architectures or [])]
    if names and not set(names) & set(known):
        raise InputError(f"{tools.converter} does not know the architecture {names[0]}. {NEWER_OR_MERGE}")


def convert(tools: Tools, merged: Path, file: Path, name: str, trusted: bool) -> None:
    """Writes the model in f16."""
    if not trusted:  # the converter runs some tokenizers' own code without asking
        for config in merged.glob("*config.json"):
            if (content := read_json(config)).pop("auto_map", None):
                write_json(config, content)
    arguments = [str(merged), "--outfile", str(file), "--outtype", "f16", f"--model-name={name}"]
    _run_converter(tools, arguments, NEWER_OR_MERGE)


def quantize(
    tools: Tools, source: Path, file: Path, type_: str, adds_bos: bool, stop_id: int
) -> tuple[int, int] | None:
    """Copies the file in its final type, with metadata that makes llama.cpp prompt and stop as the run did.

    Returns how many of how many tensors got another type, if any did.
    """
    metadata = {
        "tokenizer.ggml.add_bos_token": f"bool:{str(adds_bos).lower()}",
        "tokenizer.ggml.add_eos_token": "bool:false",
        "tokenizer.ggml.eot_token_id": f"int:{stop_id}",
        "general.sampling.temp": "float:0",
    }
    options = [part for key, value in metadata.items() for part in ("--override-kv", f"{key}={value}")]
    command = list(
        map(str, [tools.quantizer, *options, source, file, type_.upper(), torch.get_num_threads()])
    )
    fix = f"It may be older than the converter, or the disk may be full. {NEWER_OR_MERGE}"
    found = _FALLBACKS.search(run_to_end(QUANTIZER, command, fix))
    return (int(found[1]), int(found[2])) if found else None


def _run_converter(tools: Tools, arguments: list[str], fix: str) -> str:
    env = {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    return run_to_end(CONVERTER, [sys.executable, tools.converter, *arguments], fix, env)
