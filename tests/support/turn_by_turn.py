"""The definition of a chat's tokens: each reply is rendered and tokenized with all that precedes it."""

from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.replies import ReplyRenderer


def turn_by_turn(tokenizer, chat, train_on="assistant"):
    """Lists the ids, the weights and the last reply's start of each sequence."""
    renderer, stop_ids = ReplyRenderer(ChatTemplate(tokenizer)), Renderer(tokenizer, train_on).stop_ids
    chat, sequences = renderer.fit(chat), []
    for index in chat.replies if train_on == "assistant" else chat.replies[-1:]:
        prompt, reply = _split(tokenizer, *renderer.render(chat.tools, False, chat.messages[: index + 1]))
        reply += [] if reply and reply[-1] in stop_ids else [tokenizer.eos_token_id]
        weights = [0.0] + [float(train_on == "all")] * (len(prompt) - 1) + [1.0] * len(reply)
        if sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]:
            earlier = sequences.pop()[1]
            weights[: len(earlier)] = earlier
        sequences.append((prompt + reply, weights, len(prompt)))
    return sequences


def listed(sequences):
    return [
        (sequence.ids.tolist(), sequence.weights.tolist(), sequence.reply_start) for sequence in sequences
    ]


def _split(tokenizer, prompt, reply):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    for anchor in (prompt, "\n", tokenizer.eos_token):
        before, joined = encode(anchor), encode(anchor + reply)
        if joined[: len(before)] == before:
            return encode(prompt), joined[len(before) :]
    return encode(prompt), encode(reply)
