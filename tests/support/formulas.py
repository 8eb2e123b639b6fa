"""Each objective from its definition, a sequence at a time. It imports none of our code."""

import hashlib
import json
import re

import torch
from torch.nn.functional import cross_entropy, logsigmoid

from tests.support.plain import labelled


def _logits(model, prompt, answer):
    return model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]


def _logprobs(model, prompt, answer, temperature=1.0):
    return -cross_entropy(
        _logits(model, prompt, answer) / temperature, torch.tensor(answer), reduction="none"
    )


def halves(tokenizer, row, answer="completion"):
    if "halves" in row:  # a processor has made them
        return row["halves"][answer]
    ids, labels = labelled(tokenizer, row | {"completion": row[answer]})
    return ids[labels == -100].tolist(), ids[labels != -100].tolist()


def blocks(tokenizer, rows, length):
    stream = [
        token for row in rows for token in [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
    ]
    return [([stream[at]], stream[at + 1 : at + length]) for at in range(0, len(stream) - 1, length - 1)]


def _weight(tokenizer, token):
    text = tokenizer.decode([token])
    if text == "<|end|>":
        return 1
    if any(character.isdigit() for character in text):
        return 3
    return 2 if set(text) & set("|\n-") else 1


def likelihood(model, tokenizer, pairs, smoothing=0.0, gamma=0.0, weighted=False):
    total = weight = 0
    for prompt, answer in pairs:
        logits, wanted = _logits(model, prompt, answer), torch.tensor(answer)
        weights = torch.tensor([_weight(tokenizer, token) if weighted else 1 for token in answer])
        p = logits.detach().softmax(-1)[range(len(answer)), wanted]
        losses = cross_entropy(logits, wanted, reduction="none", label_smoothing=smoothing)
        total, weight = total + (weights * (1 - p) ** gamma * losses).sum(), weight + weights.sum()
    return total / weight


def margins(model, reference, tokenizer, rows):
    """Computes each pair's log-ratio margin, without β."""

    def ratio(row, answer):
        prompt, answer = halves(tokenizer, row, answer)
        return (_logprobs(model, prompt, answer) - _logprobs(reference, prompt, answer).detach()).sum()

    return torch.stack([ratio(row, "completion") - ratio(row, "rejected") for row in rows])


def dpo(model, reference, tokenizer, rows, beta):
    return -logsigmoid(beta * margins(model, reference, tokenizer, rows)).mean()


def _seed(*parts):
    return int(hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:15], 16)


@torch.no_grad()
def answer(model, tokenizer, prompt, limit, temperature=None, seed=None):
    """Generates a token at a time, with no cache or batch. `seed` is (job seed, step, rollout number)."""
    generator = torch.Generator().manual_seed(_seed(_seed(*seed[:2]), seed[2])) if seed else None
    tokens, stops = [], tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"])
    while len(tokens) < limit and not set(tokens) & set(stops):
        logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, -1]
        if seed:
            logits = logits / temperature - (-torch.rand(len(logits), generator=generator).log()).log()
        tokens.append(int(logits.argmax()))
    return tokens


def reward(tokenizer, row, tokens):
    text = tokenizer.decode(tokens).removesuffix("<|end|>").removesuffix("</s>")
    return text.count(row["letter"]) + len(text) / 20 + (0.5 if re.search("[0-9]", text) else 0)


def grpo(model, reference, tokenizer, rows, step, size, beta, temperature, limit):
    total = count = 0
    for number, row in enumerate(rows):
        prompt = halves(tokenizer, row)[0]
        group = [
            answer(model, tokenizer, prompt, limit, temperature, (0, step, number * size + k))
            for k in range(size)
        ]
        rewards = torch.tensor([reward(tokenizer, row, tokens) for tokens in group], dtype=torch.float64)
        for tokens, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            own = _logprobs(model, prompt, tokens, temperature)
            ratio, d = (
                (own - own.detach()).exp(),
                _logprobs(reference, prompt, tokens, temperature).detach() - own,
            )
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            total, count = total - (gain - beta * (d.exp() - d - 1)).sum(), count + len(tokens)
    return total / count


def self_critical(model, tokenizer, rows, step, temperature, limit):
    total = 0
    for number, row in enumerate(rows):
        prompt = halves(tokenizer, row)[0]
        sampled = answer(model, tokenizer, prompt, limit, temperature, (0, step, number))
        advantage = reward(tokenizer, row, sampled) - reward(
            tokenizer, row, answer(model, tokenizer, prompt, limit)
        )
        total = total - advantage * _logprobs(model, prompt, sampled, temperature).mean()
    return total / len(rows)
