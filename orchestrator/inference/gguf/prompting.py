"""How llama.cpp and Ollama must prompt a model so that it answers as trained, and where they cannot."""

from dataclasses import dataclass

from orchestrator.inference.gguf.layout import Layout, Step, find_layout
from orchestrator.inference.gguf.modelfile import render_modelfile
from orchestrator.inference.load import ModelLoader
from orchestrator.inference.reports.gguf import GRAMMAR
from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.stops import Stops
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.replies import probe_replies

_MIN_CONTEXT = 4096  # Ollama's own default


@dataclass(frozen=True)
class Prompting:
    added_bos: list[int]  # what the file's tokenizer puts before a prompt
    stop_id: int  # that ends the trained replies
    max_new_tokens: int
    context: int
    modelfile: str
    grammar: str  # of a classifier's labels
    notes: list[str]


def plan_prompting(loader: ModelLoader, file: str) -> Prompting:
    tokenizer, settings, source = loader.tokenizer, loader.settings, loader.source
    defaults, bos = PromptDefaults.model_validate(settings), tokenizer.bos_token or ""
    layout, adds_bos, stop_id = None, bool(settings["bos"]), tokenizer.eos_token_id
    if settings["chat"]:
        layout = find_layout(tokenizer, defaults.tool_list, bool(defaults.system))
        opening = layout.texts.get(Step("", "user", bool(defaults.system), True), "")
        # A token that opens every turn, as in ChatML, is left to the template even if it is called BOS.
        is_once = "".join(layout.texts[step] for step in layout.texts if step.previous).count(bos) == 0
        adds_bos = bool(bos) and opening.startswith(bos) and (adds_bos or is_once)
        stop = Stops(ChatTemplate(tokenizer)).of_reply.stop
        stop_id = tokenizer.get_vocab().get(stop, stop_id)

    labels = [settings["reply_prefix"] + label + settings["reply_suffix"] for label in source.saved.labels]
    # A grammar lets a label be spelled a byte at a time.
    limit = max([settings["max_new_tokens"], *(len(label.encode()) + 1 for label in labels)])
    context = max(_MIN_CONTEXT, (source.origin.spec.data.max_length if source.origin else 0) + limit)
    context = min(
        context, getattr(loader.config.get_text_config(), "max_position_embeddings", None) or context
    )
    stops = [tokenizer.decode([token]) for token in settings["stop_ids"]]
    modelfile = render_modelfile(file, layout, defaults, bos if adds_bos else "", stops, limit, context)
    added_bos = [tokenizer.bos_token_id] if adds_bos else []
    return Prompting(
        added_bos, stop_id, limit, context, modelfile, label_grammar(labels), _notes(loader, layout)
    )


def label_grammar(labels: list[str]) -> str:
    """GBNF that allows only these texts."""
    escapes = {ord(c): f"\\x{ord(c):02x}" for c in ('"', "\\", *map(chr, range(32)))}
    choices = " |\n".join(f'  "{label.translate(escapes)}"' for label in labels)
    return f"root ::= (\n{choices}\n)\n" if labels else ""


def _notes(loader: ModelLoader, layout: Layout | None) -> list[str]:
    settings, notes = loader.settings, []
    if layout is None:
        use = "Use llama-server's /completion, with the prompt"
        use += " in the run's format" if settings["prompt_format"] else " as it is"
        notes.append(f"The model has no chat template. {use}. Ollama continues a chat's last message.")
    elif layout.inexact:
        notes.append(f"Ollama's template cannot match the run's for {', or '.join(layout.inexact)}.")
    if len(settings["prompt_format"]) > 2:
        notes.append("In Ollama, a prompt that begins and ends as the run's format does is not formatted.")
    if settings["tools"]:
        notes.append(
            "In Ollama, the run's tools are part of the template. A request cannot bring its own, "
            "and a call comes back as text, not as tool_calls."
        )
    if probe_replies(loader.tokenizer, settings["stop_ids"], settings["chat"]).tags:
        notes.append(
            "In Ollama, an answer keeps any thought and its tags. Take them out of a chat's history."
        )
    elif around := settings["reply_prefix"] + settings["reply_suffix"]:
        notes.append(f"In Ollama, an answer keeps what the template puts around a reply: {around!r}.")
    if loader.source.saved.labels:
        notes.append(
            f"The file writes a label token by token, with no confidence. {GRAMMAR} holds llama.cpp to the "
            "labels. Ollama takes no grammar, so it may write something else."
        )
    if hasattr(loader.config, "vision_config"):
        notes.append("The file has only the language model, so it takes no images.")
    if settings["quantization"]:
        notes.append(
            f"The adapter was trained on {settings['quantization']} weights, and merged into the originals."
        )
    return notes
