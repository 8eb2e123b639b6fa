"""generation.json: how a model's prompts are made, its replies read, and its weights loaded."""

from transformers import PreTrainedTokenizerBase

from orchestrator.dataprep.inputs import Inputs
from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.inference.model_source import SavedSettings
from workers.data.sources import Source
from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.render import Renderer
from workers.generation.prompt_defaults import PromptDefaults, reading_defaults
from workers.generation.replies import probe_replies
from workers.model.load import load_settings, loading_class
from workers.model.settings import Settings
from workers.sections import Model, Vision
from workers.storage import Folder


def write_settings(
    run: Folder, inputs: Inputs, sources: list[Source], shared: dict[str, str], labels: tuple[str, ...]
) -> None:
    """`shared` has the system prompt and the tools, if all rows have the same."""
    spec = inputs.spec
    saved = SavedSettings(
        chat=not all(source.is_plain_text for source in sources),
        system=shared.get("system") or spec.data.system,
        tools=shared.get("tools"),
        # The shards of a run that an earlier release began may end on another token than today's would.
        stop_ids=run.read_json(SETTINGS, SETTINGS_FORMAT)["stop_ids"] if run.has(SETTINGS) else (),
        max_new_tokens=spec.eval.generation.max_new_tokens,
        labels=labels,
        **reading_defaults(spec.data),
    )
    run.write_json(SETTINGS, complete_settings(saved, spec.model, spec.vision, inputs.tokenizer))


def complete_settings(
    saved: SavedSettings, model: Model, vision: Vision | None, tokenizer: PreTrainedTokenizerBase
) -> Settings:
    """Adds what follows from the tokenizer and the model to the keys that are read back."""
    renderer, is_chat = Renderer(tokenizer, "last"), saved.chat and bool(tokenizer.chat_template)
    replies = probe_replies(tokenizer, sorted({*renderer.stop_ids, *saved.stop_ids}), is_chat)
    defaults = saved.model_dump(include=set(PromptDefaults.model_fields), exclude_none=True)
    prompting = (
        {"system": saved.system, "tools": saved.tools} if is_chat else dict.fromkeys(("system", "tools"))
    )
    return {
        "format": saved.format,
        "chat": is_chat,
        **(defaults | prompting),
        "content_parts": is_chat and ChatTemplate(tokenizer).needs_parts,
        "bos": renderer.bos,
        "stop_ids": replies.stop_ids,
        "reply_prefix": replies.prefix,
        "reply_suffix": replies.suffix,
        "max_new_tokens": saved.max_new_tokens,
        **({"labels": list(saved.labels)} if saved.labels else {}),
        "auto_class": loading_class(model, vision),
        **load_settings(model, vision),
    }
