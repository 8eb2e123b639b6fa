"""Finds the prompts in what a caller gives, and encodes them."""

from typing import Any

from transformers import PreTrainedTokenizerBase

PLACEHOLDER_REPLY = {"role": "assistant", "content": "Reply"}


def template_prefix(tokenizer: PreTrainedTokenizerBase, reply_ids: list[int], reply: str) -> str:
    """Finds what the chat template wrote before a reply's own text, such as an empty think block."""
    suffix = reply.strip() + tokenizer.decode(reply_ids[-1:])
    return str(tokenizer.decode(reply_ids).rpartition(suffix)[0]) if suffix else ""


def encode_plain_prompt(tokenizer: PreTrainedTokenizerBase, text: str, bos: list[int]) -> list[int]:
    """The prompt's ids for a model that was trained without a chat template."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    return ids if ids[:1] == bos else bos + ids


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)


def list_prompts(given: Any) -> list[Any]:
    """Lists the texts and conversations in a prompt, a list, an array, a table or a mapping of columns."""
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    elif hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | dict) or is_conversation(given):
        given = [given]
    prompts = []
    for item in given:
        columns = list(item) if isinstance(item, dict) else []
        if names := [name for name in columns if len(columns) == 1 or name in ("prompt", "messages")]:
            prompts += list_prompts(item[names[0]])
        elif isinstance(item, str) or (is_conversation(item) and all("role" in message for message in item)):
            prompts.append(item)
        else:
            raise ValueError(f"{item!r:.60} is no prompt. Give texts, message lists, or a one-column table.")
    return prompts
