"""Finds the tokens that end a reply: the model's own, and the template's where it writes none of those."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def get_model_stops(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """The tokenizer's EOS token, and the others at which transformers' `generate` stops for its model."""
    return [tokenizer.eos_token, *tokenizer.init_kwargs.get("stop_tokens", [])]


def set_model_stops(tokenizer: "PreTrainedTokenizerBase", eos_token_id: int | list[int] | None) -> None:
    """Records a generation config's EOS ids in `init_kwargs`, so that they go wherever the tokenizer goes."""
    ids = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    others = [id_ for id_ in ids if id_ != tokenizer.eos_token_id and 0 <= id_ < len(tokenizer)]
    tokenizer.init_kwargs.pop("stop_tokens", None)
    if others:
        tokenizer.init_kwargs["stop_tokens"] = tokenizer.convert_ids_to_tokens(others)
