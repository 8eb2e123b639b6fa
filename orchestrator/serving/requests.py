"""The fields of a request. Each is honoured or refused by name, and null counts as absent."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from orchestrator.serving.errors import ApiError
from workers.data.readers.record import parse_json

_Text = Annotated[str, Field(min_length=1)]
_Count = Annotated[int, Field(ge=1)]

# Fields of OpenAI's that are taken only with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "store": False,
    "metadata": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "service_tier": "auto",
}


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class _ImageUrl(_Object):
    url: str
    detail: Literal["auto"] | None = None


class _Part(_Object):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageUrl | None = None


class _Called(_Object):
    name: _Text
    arguments: str


class _Call(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called
    index: int | None = Field(None, exclude=True)  # its place in the list, which a streamed call comes with


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = Field([], exclude=True)


class _Named(_Object):
    name: _Text


class _Function(_Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


class NamedChoice(_Object):
    type: Literal["function"]
    function: _Named


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(_Object):
    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: _Text | list[_Text] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # who goes into the log

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def limit(self) -> int | None:
        return self.max_tokens


class TextRequest(Request):
    prompt: _Text | Annotated[list[_Text], Field(min_length=1, max_length=1)]


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, JsonValue] = {}
    reasoning_effort: str | None = None
    written_tools: list[Any] | None = Field(None, exclude=True)  # whose order of keys a template keeps

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


_Kind = TypeVar("_Kind", TextRequest, ChatRequest)


def read_request(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        fields = json.loads(body)
        json.dumps(fields, ensure_ascii=False).encode()  # which refuses half of a surrogate pair
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ApiError("The body is not a JSON object of valid Unicode text. Send one.")
    for name, neutral in _NEUTRAL.items():
        value = fields.pop(name, None)
        if value is not None and (value != neutral or isinstance(value, bool) != isinstance(neutral, bool)):
            raise _unsupported(name, f"Leave it out, or send {json.dumps(neutral)}")
    if "written_tools" in fields:
        raise _unsupported("written_tools")
    try:
        request = kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error, fields) from None
    if isinstance(request, ChatRequest):
        _check_chat(request)
        if request.tools is not None:  # read as training reads them, which keeps the spelling of numbers
            request.written_tools = parse_json(body.decode(json.detect_encoding(body)))["tools"]
    return request


def _check_chat(request: ChatRequest) -> None:
    if request.max_tokens not in (None, request.limit):
        raise ApiError("max_tokens and max_completion_tokens differ. Send one.", "max_tokens")
    for index, tool in enumerate(request.tools or []):
        if tool.function.strict:
            fix = "Arguments are not held to their schema, so leave it out"
            raise _unsupported(f"tools[{index}].function.strict", fix)
    for index, message in enumerate(request.messages):
        place = f"messages[{index}].content"
        for part in message.content if isinstance(message.content, list) else []:
            if part.model_fields_set != {"type", part.type}:
                raise ApiError(f'{place} has a part of type {part.type}. Give it only "{part.type}".', place)
            if part.image_url and not part.image_url.url.startswith("data:"):
                raise ApiError(f"{place} names an image, which is never opened. Send a data: URL.", place)
    if all(message.role != "user" for message in request.messages):
        raise ApiError("messages has no message of the user. Add one.", "messages")
    if request.messages[-1].role not in ("user", "tool"):
        cause = f'messages ends with the role "{request.messages[-1].role}", so there is nothing to answer'
        raise ApiError(f"{cause}. End with a user's or a tool's message.", "messages")


def _unsupported(name: str, fix: str = "Leave it out") -> ApiError:
    return ApiError(f"{name} is not supported. {fix}.", name, code="unsupported_parameter")


def _refusal(error: ValidationError, fields: dict[str, Any]) -> ApiError:
    """Reports the deepest fault, which for a field of several forms is in the form that was meant."""
    place, fault = max(
        ((_place(fault, fields), fault) for fault in error.errors()), key=lambda pair: len(pair[0])
    )
    if fault["type"] == "extra_forbidden":
        return _unsupported(place)
    rule = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    return ApiError(f"{place}: {rule}.", place)


def _place(fault: Any, value: Any) -> str:
    """Writes a fault's path as `messages[0].role`, without the names that pydantic gives a union's forms."""
    place, (*steps, last) = "", fault["loc"]
    for step in (*steps, last):
        if step in value if isinstance(value, dict) else isinstance(step, int):
            value = value[step]
        elif not (step is last and fault["type"] == "missing"):
            continue
        place += f"[{step}]" if isinstance(step, int) else f".{step}"
    return place.removeprefix(".")
