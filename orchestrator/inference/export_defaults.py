"""Makes an export answer as its run was scored, for whatever reads only transformers' files."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE, GENERATION_CONFIG_NAME

from workers.generation.decoding import GREEDY
from workers.generation.prompt_defaults import PromptDefaults
from workers.model.settings import Settings
from workers.model.template_preambles import with_defaults

# transformers refuses to save these beside greedy decoding, and a server would sample by them.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_BEAMS = ("num_return_sequences", "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty")


def write_defaults(stage: Path, tokenizer: PreTrainedTokenizerBase, settings: Settings) -> None:
    """Rewrites the chat template and the generation config. Call it once all else is saved."""
    if settings["chat"]:
        defaults = PromptDefaults.model_validate(settings)
        made = with_defaults(tokenizer, defaults.system, defaults.tool_list, defaults.prompt_format)
        for name, text in made.items() if isinstance(made, dict) else [("default", made)]:
            file = CHAT_TEMPLATE_FILE if name == "default" else f"{CHAT_TEMPLATE_DIR}/{name}.jinja"
            (stage / file).write_text(text, encoding="utf-8")

    path = stage / GENERATION_CONFIG_NAME
    own = json.loads(path.read_bytes()) if path.exists() else {}
    # With the last of these, transformers would make the config anew from config.json.
    dropped = (*_SAMPLING, *_BEAMS, "max_length", "_from_model_config")
    config = {key: value for key, value in own.items() if key not in dropped} | GREEDY
    config |= {"eos_token_id": settings["stop_ids"], "max_new_tokens": settings["max_new_tokens"]}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
