"""Turns a request into the tokens that `generate` would give the model, with the run's defaults."""

import copy
import inspect
import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from orchestrator.inference.load import ModelLoader
from orchestrator.serving.errors import ApiError
from orchestrator.serving.requests import ChatRequest, NamedChoice, TextRequest
from orchestrator.serving.tool_calls import CallFormat, probe_calls
from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Tool
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.turn_markers import TurnMarkers
from workers.errors import InputError
from workers.generation.completions import Completer, Prompt, encode_prompt
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.prompts import conversation_of
from workers.generation.replies import Replies, probe_replies
from workers.model.load import CPU, load_skeleton
from workers.model.pretrained import context_length

_TEMPLATES_KEPT = 16


@dataclass(frozen=True)
class Prepared:
    """A prompt, and how to read its reply."""

    row: dict[str, Any]  # as `TunedModel` takes it
    prompt: Prompt
    replies: Replies
    tools: list[Tool]
    calls: CallFormat | None  # None if the reply is only text
    opening: list[int]  # the reply's first tokens, where `tool_choice` demands a call


class Prompter:
    """Needs no weights, which vLLM holds elsewhere."""

    def __init__(self, loader: ModelLoader) -> None:
        source, settings = loader.source, loader.settings
        self.tokenizer, self.is_chat = loader.tokenizer, bool(settings["chat"])
        self.stop_ids: list[int] = settings["stop_ids"]
        self.max_new_tokens: int = settings["max_new_tokens"]
        self.image_processor = loader.image_processor if source.vision else None
        self._defaults = PromptDefaults.model_validate(settings)
        self._skeleton = load_skeleton(source.model, source.vision)
        self.context = context_length(loader.config)
        self._markers = TurnMarkers(self.tokenizer) if self.is_chat and source.refuses_markers else None
        self._template = lru_cache(_TEMPLATES_KEPT)(self._probe)
        self._template("{}")

    def prepare(self, request: ChatRequest | TextRequest) -> Prepared:
        if isinstance(request, ChatRequest):
            return self._chat(request)
        if self.is_chat:
            raise ApiError("This model was trained with a chat template. Use /v1/chat/completions.", "prompt")
        row = {"messages": [{"role": "user", "content": "".join(request.prompt)}]}
        renderer, replies, _ = self._template("{}")
        return Prepared(row, self._encode(row, renderer, replies, "prompt")[1], replies, [], None, [])

    def _chat(self, request: ChatRequest) -> Prepared:
        renderer, replies, calls = self._template(json.dumps(self._variables(request), sort_keys=True))
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        for message in messages:
            if message["role"] == "assistant" and isinstance(message["content"], str):
                message["content"] = replies.as_history(message["content"])
        tools = [] if request.tool_choice == "none" else request.written_tools
        row = {"messages": messages} | ({} if tools is None else {"tools": tools})
        if not calls and (self._defaults.tools if tools is None else tools):
            raise ApiError(
                "The model's chat template has no calls that can be read. Send tools: [].", "tools"
            )
        chat, prompt = self._encode(row, renderer, replies, "messages")
        # Training passes over a speaker's name that the template does not show.
        if named := [at for at, turn in enumerate(request.messages) if turn.name and turn.role != "tool"]:
            unnamed = [turn | {"name": None} if at in named else turn for at, turn in enumerate(messages)]
            if self._encode(row | {"messages": unnamed}, renderer, replies, "messages")[1].ids == prompt.ids:
                place = f"messages[{named[0]}].name"
                raise ApiError(f"{place} is not shown by the model's chat template. Leave it out.", place)
        # A run may have been taught calls without being shown the tools.
        if not (chat.tools or (tools is None and calls and calls.is_tagged)):
            calls = None
        return Prepared(row, prompt, replies, chat.tools, calls, self._opening(request, chat.tools, calls))

    def _encode(
        self, row: dict[str, Any], renderer: Renderer, replies: Replies, param: str
    ) -> tuple[Conversation, Prompt]:
        try:
            # With no folder, no image can be a file, whatever form a message might name it in.
            chat = replace(conversation_of(row, self._defaults), folder=None)
            if chat.images and not self.image_processor:
                raise ApiError("This model was trained on text alone. Leave the image out.", param)
            if self._markers:
                self._markers.check(replace(chat, messages=chat.messages[:-1]))
            completer = Completer(self._skeleton, replies, None, CPU, torch.float32)
            return chat, encode_prompt(completer, renderer, chat, self.is_chat)
        except BadRow as bad:
            raise ApiError(f"The prompt cannot be used: {bad.cause}. Remove it.", param) from None
        except InputError as error:
            code = "context_length_exceeded" if "but the context is" in str(error) else None
            raise ApiError(str(error), param, code=code) from None

    def _opening(self, request: ChatRequest, tools: list[Tool], calls: CallFormat | None) -> list[int]:
        if (choice := request.tool_choice) in ("auto", "none"):
            return []
        name = choice.function.name if isinstance(choice, NamedChoice) else None
        if not (calls and tools) or (name and all(tool["function"]["name"] != name for tool in tools)):
            wanted = f'the tool "{name}"' if name else "a tool"
            raise ApiError(f"tool_choice asks for {wanted}, which is not in tools. Add it.", "tool_choice")
        if len(tools) == 1:
            name = tools[0]["function"]["name"]
        return list(self.tokenizer.encode(calls.opening(name), add_special_tokens=False))

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """Takes only the template's own variables. An argument such as `chat_template` would replace it."""
        given = {
            f"chat_template_kwargs.{name}": value for name, value in request.chat_template_kwargs.items()
        }
        if request.reasoning_effort:
            given["reasoning_effort"] = request.reasoning_effort
        source = str(self.tokenizer.chat_template) if self.is_chat and given else ""
        names = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)\{[{%].*?[%}]\}", source))))
        names -= {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        variables = {}
        for place, value in given.items():
            if (name := place.removeprefix("chat_template_kwargs.")) not in names:
                raise ApiError(f"{place} is no variable of the model's chat template. Leave it out.", place)
            variables[name] = value
        return variables

    def _probe(self, variables: str) -> tuple[Renderer, Replies, CallFormat | None]:
        """`variables` are JSON. They may change what the template puts around a reply or a call."""
        tokenizer, own = copy.copy(self.tokenizer), self.tokenizer.init_kwargs
        settings = own.get("chat_template_kwargs", {}) | json.loads(variables)
        tokenizer.init_kwargs = own | {"chat_template_kwargs": settings}
        renderer = Renderer(tokenizer, "last", self.image_processor)
        replies = probe_replies(tokenizer, self.stop_ids, self.is_chat)
        return renderer, replies, probe_calls(renderer, replies) if self.is_chat else None
