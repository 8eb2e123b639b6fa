"""What the front asks of an engine: tokens in, tokens out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from workers.generation.completions import Prompt


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: list[int]
    temperature: float  # 0 is greedy
    top_p: float


class Engine(Protocol):
    name: str

    def generate(self, prompt: Prompt, decoding: Decoding) -> AsyncGenerator[int, None]:
        """Yields each new token, through the stop token. Closing the generator stops the work."""

    def failure(self) -> str | None:
        """Why the engine has stopped, if it has."""
