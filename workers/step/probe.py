"""Finds the fastest route that agrees with the model's own forward pass. No architecture is trusted."""

from dataclasses import replace

import torch
from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import Pack, make_pack
from workers.engine.base import Engine
from workers.errors import InputError, RunError, first_line, lacks_memory
from workers.model.attention import use_tree_attention
from workers.model.logprobs import ForwardConfig, Packing, usual_head

_LENGTH, _COMMON = 12, 5
# Largest change in a log-probability: (from the model's own pass, when only something else changes).
# The second can be tight in any precision, because both passes do the same arithmetic.
_FULL_PRECISION = (1e-3, 1e-4)
_HALF_PRECISION = (0.5, 0.05)


def choose_forward_config(engine: Engine, packing: str, longest: int) -> tuple[ForwardConfig, str]:
    """The route, and why a faster one is not safe, if there is one. Every rank runs the same probe."""
    model = engine.model
    use_tree_attention(model, False)
    with engine.evaluating():
        probe = _Probe(engine, longest)
        faults: list[str] = []
        chosen: Packing = "none"
        candidates: list[Packing] = ["tree", "flat"]
        for candidate in (one for one in candidates if packing in (one, "auto")):
            if not (fault := probe.fault_of(candidate)):
                chosen = candidate
                break
            if packing != "auto":
                raise InputError(f"compute.packing: {packing} is not safe, since {fault}. Set it to auto.")
            faults.append(fault)
    return ForwardConfig(chosen, probe.chunked), faults[-1] if faults else ""


class _Probe:
    def __init__(self, engine: Engine, longest: int) -> None:
        self._engine, self._longest = engine, longest
        self._near, self._same = _FULL_PRECISION if engine.dtype == torch.float32 else _HALF_PRECISION
        # Low ids, because the high ones tend to be markers for images and the like.
        ordinary = max(2, engine.text_config.vocab_size // 2)
        rows = torch.randint(1, ordinary, (3, _LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
        self._subject, self._neighbours = rows[0], rows[1:]

        alone = self._pack([self._subject])
        model, hidden = engine.model, list[Tensor]()
        with model.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: hidden.append(given[0])
        ):
            logits = model(input_ids=alone.tokens[None], use_cache=False).logits.float()
        self._own = logits[0, :-1].log_softmax(-1).gather(-1, alone.tokens[1:, None])[:, 0]
        if engine.ranks.any(not self._own.isfinite().all()):
            raise InputError(
                f"model.dtype: in {engine.dtype}, the model's output is not finite before any training. "
                "Set model.dtype: fp32, or check its weights."
            )
        other_end = self._pack([[*self._subject[:-1], 0]])
        plainly = [engine.score(pack, ForwardConfig("none", False), 1) for pack in (alone, other_end)]
        if self._differ(plainly[0][:-1], plainly[1][:-1], self._near):
            raise InputError(
                "model: it sees the tokens that it should predict, as an encoder does. "
                "Name a causal language model."
            )
        if self._differ(plainly[0], self._own, self._near):
            raise RunError(
                "The model's own forward pass cannot be reproduced, so it cannot be trained safely."
            )
        try:
            usual = usual_head(model)(hidden[0]).float()
            self.chunked = not (
                self._differ(usual, logits, self._same)
                or self._differ(engine.score(alone, ForwardConfig("none", True), 3), self._own, self._near)
            )
        except (RuntimeError, IndexError) as error:  # as when the model never calls its head
            if lacks_memory(error):
                raise
            self.chunked = False

    def fault_of(self, packing: Packing) -> str | None:
        """Leaves the model with the attention that the packing needs, or else with its own."""
        model = self._engine.model
        if packing == "tree" and not use_tree_attention(model, True):
            return "this model does not use transformers' attention interface"
        try:
            fault = self._compare(packing)
        except Exception as error:
            if lacks_memory(error):
                raise
            fault = f"this model fails on a {packing} pack ({first_line(error)})"
        if fault:
            use_tree_attention(model, False)
        return fault

    def _compare(self, packing: Packing) -> str | None:
        tree, forward_config = packing == "tree", ForwardConfig(packing, self.chunked)

        def last_scores(pack: Pack, positions: Tensor) -> Tensor:
            return self._engine.score(replace(pack, positions=positions), forward_config, 1)[1 - _LENGTH :]

        # A layer may learn from the positions where a sequence starts. It cannot learn where a branch comes
        # from, so in a tree only attention may mix tokens: with unbroken positions, any other layer leaks.
        packs = [self._pack([neighbour, self._subject]) for neighbour in self._neighbours]
        positions = torch.arange(2 * _LENGTH, device=self._engine.device) if tree else packs[0].positions
        if self._differ(last_scores(packs[0], positions), last_scores(packs[1], positions), self._same):
            return "examples in a pack would affect each other in this model"

        # The lowest id sorts first, so the subject branches off a sibling that lies between its two parts.
        sibling = self._subject[:_COMMON] + [0] * (_LENGTH - _COMMON)
        pack = self._pack([sibling, self._subject], tree)
        # Some rotary embeddings switch on the pack's largest position, so make it the data's largest.
        stretched, end = pack.positions.clone(), pack.tree.branches[0][1]
        stretched[_COMMON if tree else 0 : end] += max(0, self._longest - end)
        scores = last_scores(pack, pack.positions)
        if self._differ(scores, self._own, self._near):
            return f"a {packing} pack does not give this model's own results"
        if self._differ(last_scores(pack, stretched), scores, self._same):
            return "this model encodes positions by the longest example in a pack"
        return None

    def _pack(self, rows: list[list[int]], share_prefixes: bool = False) -> Pack:
        examples = [Example((TokenSequence.of(row, [1.0] * _LENGTH),)) for row in rows]
        return make_pack(examples, self._engine.device, share_prefixes)

    def _differ(self, one: Tensor, other: Tensor, limit: float) -> bool:
        return self._engine.ranks.any(not (one - other).abs().max().item() <= limit)
