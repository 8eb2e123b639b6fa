"""Finds, by experiment, the fastest `ForwardConfig` that agrees with the model's own forward pass."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import Pack, make_pack
from workers.data.packing.padding import Padding
from workers.engine import Engine
from workers.errors import InputError, RunError, first_line, is_out_of_memory
from workers.model.logprobs import ForwardConfig, Packing, usual_head
from workers.model.tree.attention import use_tree_attention
from workers.model.tree.tree_pass import branch_by_branch
from workers.step.padding_probe import PaddingProbe

_FASTEST_FIRST: tuple[Packing, ...] = ("tree", "flat", "padded")
_LENGTH, _PREFIX = 12, 5


def choose_forward_config(engine: Engine, packing: str, longest: int) -> tuple[ForwardConfig, str]:
    """Returns the config, and why any faster one is not safe. Every rank runs the same probe."""
    use_tree_attention(engine.model, False)
    with engine.evaluating():
        probe, fault = _Probe(engine, longest), ""
        for candidate in (name for name in _FASTEST_FIRST if packing in (name, "auto")):
            previous_fault, fault = fault, probe.fault_of(candidate)
            if not fault:
                return ForwardConfig(candidate, probe.chunked, probe.padding), previous_fault
            if packing != "auto":
                raise InputError(f"compute.packing: {packing} is not safe, since {fault}. Set it to auto.")
    return ForwardConfig("none", probe.chunked), fault


def random_rows(engine: Engine, count: int, length: int) -> list[list[int]]:
    """Draws seeded token ids from the lower half of the vocabulary, since special tokens tend to be last."""
    high = max(2, engine.text_config.vocab_size // 2)
    return torch.randint(1, high, (count, length), generator=torch.Generator().manual_seed(0)).tolist()


class _Probe:
    def __init__(self, engine: Engine, longest: int) -> None:
        self._engine, self._longest = engine, longest
        # The largest change in a logprob: from the model's own pass, and when only something else changes.
        # The second can be tight in any precision, because both passes do the same arithmetic.
        self._near, self._same = (1e-3, 1e-4) if engine.dtype == torch.float32 else (0.5, 0.05)
        self.padding = Padding()
        self._row, *self._neighbours = random_rows(engine, 3, _LENGTH)

        alone = self._pack([self._row])
        model, hidden = engine.model, list[Tensor]()
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            logits = model(input_ids=alone.tokens[None], use_cache=False).logits.float()
        self._expected = logits[0, :-1].log_softmax(-1).gather(-1, alone.tokens[1:, None])[:, 0]
        if engine.ranks.any(not self._expected.isfinite().all()):
            cause = f"in {engine.dtype}, the model's output is not finite before any training"
            raise InputError(f"model.dtype: {cause}. Set model.dtype: fp32, or check its weights.")
        other_ending = self._pack([[*self._row[:-1], 0]])
        unpacked = [engine.logprobs(pack, ForwardConfig("none", False), 1) for pack in (alone, other_ending)]
        if self._differ(unpacked[0][:-1], unpacked[1][:-1], self._near):
            cause = "it sees the tokens that it should predict, as an encoder does"
            raise InputError(f"model: {cause}. Name a causal language model.")
        if self._differ(unpacked[0], self._expected, self._near):
            raise RunError("The model's own forward pass cannot be reproduced, so it is not safe to train.")
        try:
            usual = usual_head(model, engine.text_config, hidden[0]).float()
            self.chunked = not self._differ(usual, logits, self._same) and not self._differ(
                engine.logprobs(alone, ForwardConfig("none", True), 3), self._expected, self._near
            )
        except (RuntimeError, IndexError) as error:  # as when the model never calls its head
            if is_out_of_memory(error):
                raise
            self.chunked = False

    def fault_of(self, packing: Packing) -> str:
        """Says why a packing is unsafe, if it is. Only a safe tree leaves the model with tree attention."""
        if packing == "tree" and not use_tree_attention(self._engine.model, True):
            return "this model does not use transformers' attention interface"
        try:
            fault = self._try_padding() if packing == "padded" else self._compare(packing)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault = f"this model fails on a {packing} pack ({first_line(error)})"
        if fault:
            use_tree_attention(self._engine.model, False)
        return fault

    def _try_padding(self) -> str:
        differ, differ_at_all = (partial(self._differ, tolerance=limit) for limit in (self._near, self._same))
        probe = PaddingProbe(
            self._engine, self.chunked, self._row, self._neighbours[0], differ, differ_at_all
        )
        if not (fault := probe.fault()):
            self.padding = probe.padding(self._longest)
        return fault

    def _compare(self, packing: Packing) -> str:
        config = ForwardConfig(packing, self.chunked)
        tree = config.shares_prefixes
        if self._leaks(config):
            return "examples in a pack would affect each other in this model"

        pack = self._pack([self._sibling([0] * _LENGTH), self._row], tree)
        # Some rotary embeddings switch on the pack's largest position, so make it the data's largest.
        stretched, end = pack.positions.clone(), pack.tree.branches[0][1]
        stretched[_PREFIX if tree else 0 : end] += max(0, self._longest - end)
        with branch_by_branch():  # so that keys are fetched from ancestors, and scans hand their states on
            logprobs = self._row_logprobs(pack, config)
            if self._differ(logprobs, self._expected, self._near):
                return f"a {packing} pack does not give this model's own results"
            if self._differ(
                self._row_logprobs(replace(pack, positions=stretched), config), logprobs, self._same
            ):
                return "this model encodes positions by the longest example in a pack"
        return ""

    def _leaks(self, config: ForwardConfig) -> bool:
        """Whether the row depends on an example before it, or on a sibling's tokens after their fork."""
        tree, packs = config.shares_prefixes, []
        for other in self._neighbours:
            rows = [[0, *other[-_PREFIX:]], self._sibling(other)] if tree else [other]
            pack = self._pack([*rows, self._row], tree)
            # A layer may learn from the positions where a sequence starts, but not where a branch comes from.
            # With unbroken positions, a layer that does not follow the tree leaks.
            unbroken = torch.arange(len(pack.tokens), device=self._engine.device)
            packs.append(replace(pack, positions=unbroken) if tree else pack)
        first, second = (self._row_logprobs(pack, config) for pack in packs)
        return self._differ(first, second, self._same) or self._leaks_gradient(packs[0], config)

    def _leaks_gradient(self, pack: Pack, config: ForwardConfig) -> bool:
        """Finds a leak that rounding would hide: in any precision, a stranger's gradient is exactly zero.

        The pass is in training mode, in which some layers take another path. No weight gets a gradient.
        """
        engine, nudges = self._engine, list[Tensor]()

        def nudge(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(embeddings, requires_grad=True))
            return embeddings + nudges[-1]

        engine.logprob_model.train()
        try:
            with torch.enable_grad(), engine.model.get_input_embeddings().register_forward_hook(nudge):
                # Not through the engine, which would take what follows for a step's backward pass.
                total = engine.logprob_model(pack, config, 1)[1 - _LENGTH :].sum()
                gradients = torch.autograd.grad(total, nudges, materialize_grads=True) if nudges else ()
        finally:
            engine.logprob_model.eval()
        strangers = torch.from_numpy(pack.tree.subtree_end < len(pack.tokens))  # the row is the last
        # An overflow in fp16 makes NaN of a zero, which is no evidence.
        reached = [gradient.reshape(len(strangers), -1).cpu()[strangers].abs() > 0 for gradient in gradients]
        return engine.ranks.any(any(part.any() for part in reached))

    def _row_logprobs(self, pack: Pack, config: ForwardConfig) -> Tensor:
        return self._engine.logprobs(pack, config, 1)[1 - _LENGTH :]

    def _sibling(self, other: list[int]) -> list[int]:
        """The lowest id sorts first, so in a tree this sibling lies between the row's two parts."""
        return [*self._row[:_PREFIX], 0, *other[_PREFIX + 1 :]]

    def _pack(self, rows: list[list[int]], share_prefixes: bool = False) -> Pack:
        examples = [Example((TokenSequence.of(row, [1.0] * len(row)),)) for row in rows]
        return make_pack(examples, self._engine.device, share_prefixes)

    def _differ(self, first: Tensor, second: Tensor, tolerance: float) -> bool:
        return self._engine.ranks.any(not (first - second).abs().max().item() <= tolerance)
