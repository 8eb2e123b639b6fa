"""Random chats, and how each provider's logs and fine-tuning files write them."""

import json
from dataclasses import dataclass, field

WORDS = ["cat", "sun", "é", "猫", "two lines\nof text", '"quoted"', "{brace}", "1.10", " padded "]


@dataclass
class Call:
    id: str
    name: str
    arguments: dict
    result: str | dict

    @property
    def result_text(self):
        return self.result if isinstance(self.result, str) else json.dumps(self.result, ensure_ascii=False)


@dataclass
class Reply:
    text: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[Call] = field(default_factory=list)  # the calls, in the order in which they finished


@dataclass
class Chat:
    system: str
    tools: list[dict]
    turns: list[str | Reply]  # a text is the user's


def random_chat(draw, reasons=True):
    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 3)))

    def reply(calls=()):
        said = text() if not calls or draw.random() < 0.4 else ""
        reasoning = text() if reasons and draw.random() < 0.4 else ""
        return Reply(said, reasoning, list(calls), draw.sample(calls, len(calls)))

    # Arguments that are named as the providers' own fields are.
    properties = {"type": {"type": "string"}, "input": {"type": "array", "items": {"type": "number"}}}
    schema = {"type": "object", "properties": properties, "required": ["type"]}
    names = draw.sample(["tide", "fare", "seat"], draw.randint(0, 3))
    tools = [{"name": name, "description": text(), "parameters": schema} for name in names]
    turns = []
    for _ in range(draw.randint(1, 3)):
        turns.append(text())
        for _ in range(draw.randint(0, 2) if tools else 0):
            calls = []
            for name in draw.sample(names, draw.randint(1, len(names))):
                arguments = draw.choice([{}, {"type": text()}, {"type": "OBJECT", "input": [1, 2.5]}])
                result = draw.choice([text(), {"text": text(), "count": 0}])
                calls.append(Call(f"call_{len(turns)}_{name}", name, arguments, result))
            turns.append(reply(calls))
        turns.append(reply())
    return Chat(draw.choice(["", text()]), tools, turns)


def filled(**fields):
    return {key: value for key, value in fields.items() if value}


def openai(chat):
    messages = [{"role": "system", "content": chat.system}] if chat.system else []
    for turn in chat.turns:
        if isinstance(turn, str):
            messages.append({"role": "user", "content": turn})
            continue
        functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in turn.calls]
        pairs = zip(turn.calls, functions, strict=True)
        calls = [{"id": call.id, "type": "function", "function": function} for call, function in pairs]
        reply = {"role": "assistant", "content": turn.text or None, "refusal": None, "annotations": []}
        messages.append(reply | filled(tool_calls=calls, reasoning_content=turn.reasoning))
        for call in turn.results:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": call.result_text})
    return filled(messages=messages, tools=[{"type": "function", "function": tool} for tool in chat.tools])


def responses(chat):
    items = []
    for turn in chat.turns:
        if isinstance(turn, str):
            items.append({"role": "user", "content": [{"type": "input_text", "text": turn}]})
            continue
        if turn.reasoning:
            summary = [{"type": "summary_text", "text": turn.reasoning}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "gAAA"})
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            items.append({"type": "message", "role": "assistant", "status": "completed", "content": content})
        for call in turn.calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            items.append({"type": "function_call", "id": "fc_1", "call_id": call.id} | function)
        for call in turn.results:
            items.append({"type": "function_call_output", "call_id": call.id, "output": call.result_text})
    tools = [{"type": "function"} | tool for tool in chat.tools]
    return filled(instructions=chat.system, messages=items, tools=tools)


def anthropic(chat):
    cached, messages = {"cache_control": {"type": "ephemeral"}}, []
    for turn in chat.turns:
        if isinstance(turn, str):
            messages.append({"role": "user", "content": [{"type": "text", "text": turn} | cached]})
            continue
        parts = (
            [{"type": "thinking", "thinking": turn.reasoning, "signature": "Eq"}] if turn.reasoning else []
        )
        parts += [{"type": "text", "text": turn.text, "citations": None}] if turn.text else []
        for call in turn.calls:
            parts.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        messages.append({"role": "assistant", "content": parts})
        results = []
        for call in turn.results:
            content = call.result if call.name == "tide" else [{"type": "text", "text": call.result_text}]
            results.append(
                {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": False}
            )
        messages += [{"role": "user", "content": results}] if results else []
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        | cached
        for tool in chat.tools
    ]
    system = [{"type": "text", "text": chat.system} | cached] if chat.system else []
    return filled(model="any", max_tokens=64, system=system, messages=messages, tools=tools)


def gemini(chat):
    contents = []
    for turn in chat.turns:
        if isinstance(turn, str):
            contents.append({"role": "user", "parts": [{"text": turn}]})
            continue
        parts = [{"text": turn.reasoning, "thought": True}] if turn.reasoning else []
        parts += [{"text": turn.text, "thoughtSignature": "Cq"}] if turn.text else []
        parts += [{"functionCall": {"name": call.name, "args": call.arguments}} for call in turn.calls]
        contents.append({"role": "model", "parts": parts})
        results = []
        for call in turn.results:
            response = {"output": call.result} if isinstance(call.result, str) else call.result
            results.append({"functionResponse": {"name": call.name, "response": response}})
        contents += [{"role": "user", "parts": results}] if results else []
    declarations = json.dumps(chat.tools)
    for kind in ("object", "array", "string", "number"):
        declarations = declarations.replace(f'"type": "{kind}"', f'"type": "{kind.upper()}"')
    tools = [{"functionDeclarations": json.loads(declarations)}] if chat.tools else []
    system = {"role": "user", "parts": [{"text": chat.system}]} if chat.system else None
    settings = {"functionCallingConfig": {"mode": "AUTO"}}
    return filled(systemInstruction=system, contents=contents, tools=tools, toolConfig=settings)


def bedrock(chat):
    messages = []
    for turn in chat.turns:
        if isinstance(turn, str):
            messages.append(
                {"role": "user", "content": [{"text": turn}, {"cachePoint": {"type": "default"}}]}
            )
            continue
        reasoning = {"reasoningText": {"text": turn.reasoning, "signature": "Eq"}}
        parts = [{"reasoningContent": reasoning}] if turn.reasoning else []
        parts += [{"text": turn.text}] if turn.text else []
        for call in turn.calls:
            parts.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}})
        messages.append({"role": "assistant", "content": parts})
        results = []
        for call in turn.results:
            content = [{"text" if isinstance(call.result, str) else "json": call.result}]
            results.append({"toolResult": {"toolUseId": call.id, "content": content, "status": "success"}})
        messages += [{"role": "user", "content": results}] if results else []
    specs = [
        {
            "name": tool["name"],
            "description": tool["description"],
            "inputSchema": {"json": tool["parameters"]},
        }
        for tool in chat.tools
    ]
    config = {"tools": [{"toolSpec": spec} for spec in specs], "toolChoice": {"auto": {}}} if specs else None
    system = [{"text": chat.system}] if chat.system else []
    return filled(
        schemaVersion="bedrock-conversation-2024", system=system, messages=messages, toolConfig=config
    )


def sharegpt(chat):
    turns = []
    for turn in chat.turns:
        if isinstance(turn, str):
            turns.append({"from": "human", "value": turn})
            continue
        pieces = [{"from": "gpt", "value": turn.text}] if turn.text else []
        if calls := [{"name": call.name, "arguments": call.arguments} for call in turn.calls]:
            pieces.append(
                {"from": "function_call", "value": json.dumps(calls if len(calls) > 1 else calls[0])}
            )
        pieces[0] |= filled(reasoning_content=turn.reasoning)
        turns += [*pieces, *({"from": "observation", "value": call.result_text} for call in turn.calls)]
    return filled(conversations=turns, system=chat.system, tools=json.dumps(chat.tools))


def langchain(chat):
    def record(kind, content, **fields):
        return {
            "type": kind,
            "data": {"content": content, "type": kind, "name": None, "id": "run-1"} | fields,
        }

    messages = [record("system", chat.system)] if chat.system else []
    for turn in chat.turns:
        if isinstance(turn, str):
            messages.append(record("human", turn, example=False))
            continue
        calls = [{"name": c.name, "args": c.arguments, "id": c.id, "type": "tool_call"} for c in turn.calls]
        copy = openai(Chat("", [], [turn]))["messages"][0]
        extras = {key: copy.get(key) for key in ("tool_calls", "reasoning_content", "refusal")}
        metadata = {"finish_reason": "stop", "model_name": "any"}
        fields = {"additional_kwargs": extras, "response_metadata": metadata, "invalid_tool_calls": []}
        messages.append(record("ai", turn.text, tool_calls=calls, **fields))
        messages += [record("tool", c.result_text, tool_call_id=c.id, status="success") for c in turn.results]
    return filled(messages=messages, tools=chat.tools)


WRITERS = [openai, responses, anthropic, gemini, bedrock, sharegpt, langchain]
