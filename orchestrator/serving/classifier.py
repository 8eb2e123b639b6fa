"""A classifier's answer, which comes from scoring its labels and not from generation."""

from transformers import PreTrainedTokenizerBase

from orchestrator.inference.tuned_model import TunedModel
from orchestrator.serving.answers import Answer
from orchestrator.serving.errors import ApiError
from orchestrator.serving.prompting import Prepared
from orchestrator.serving.requests import ChatRequest, TextRequest
from orchestrator.serving.transformers_engine import TransformersEngine


class Classifier:
    def __init__(
        self, model: TunedModel, engine: TransformersEngine, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._model, self._engine = model, engine
        # With the stop token, which is scored too.
        self._tokens = {label: len(tokenizer.tokenize(label)) + 1 for label in model.labels}

    def check(self, request: ChatRequest | TextRequest) -> None:
        """Refuses what would change the likeliest label, or cut it."""
        cuts = request.limit is not None and request.limit < max(self._tokens.values())
        changes: dict[str, object] = {
            "temperature": request.temperature,
            "top_p": request.top_p < 1 and request.temperature is None,
            "max_tokens" if request.max_tokens else "max_completion_tokens": cuts,
            "stop": any(stop in label for stop in request.stops for label in self._tokens),
        }
        if isinstance(request, ChatRequest):
            changes |= {
                "tools": request.tools,
                "tool_choice": request.tool_choice not in ("auto", "none"),
                "chat_template_kwargs": request.chat_template_kwargs,
                "reasoning_effort": request.reasoning_effort,
            }
        if name := next((name for name, value in changes.items() if value), None):
            cause = f"{name} does not suit a classifier, which answers with its likeliest label, whole"
            raise ApiError(f"{cause}. Leave it out.", name, code="unsupported_parameter")

    async def answer(self, prepared: Prepared) -> Answer:
        found = await self._engine.call(lambda: self._model.classify([prepared.row])[0])
        scores = {"confidence": found.confidence, "probabilities": dict(found.probabilities)}
        return Answer(found.label, [], "stop", len(prepared.prompt.ids), self._tokens[found.label], scores)
