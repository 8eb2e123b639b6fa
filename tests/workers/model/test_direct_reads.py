"""A layer gets LoRA only if its parent calls it."""

import pytest
from torch import nn

from workers.model.direct_reads import is_read_directly
from workers.model.load import load_skeleton
from workers.model.lora_targets import resolve_targets
from workers.sections import Lora, Model


@pytest.mark.parametrize(
    ("architecture", "is_called"),
    [("qwen3_next", True), ("qwen3_5", True), ("granitemoehybrid", False), ("nemotron_h", False)],
)
def test_out_proj_is_adapted_where_no_kernel_takes_its_weight(tiny, architecture, is_called):
    model = load_skeleton(Model(name=tiny(architecture)))
    names = [name for name, _ in model.named_modules() if name.endswith(".out_proj") and "visual" not in name]
    assert names and all(is_read_directly(model, name) != is_called for name in names)
    assert ("out_proj" in str(resolve_targets(model, Lora()))) == is_called


class _Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.taken, self.consulted, self.clipped = (nn.Linear(2, 2) for _ in range(4))

    def init_weights(self):
        nn.init.zeros_(self.called.weight)

    def correct(self, x):
        return x @ self.clipped.weight.clamp(-1, 1) if self.training else self.clipped(x)

    def forward(self, x):
        return self._rest(self.called(x.to(self.consulted.weight.dtype)))

    def _rest(self, x):
        return self.consulted(x @ self.taken.weight)


def test_a_weight_that_is_taken_is_found_under_any_name():
    model = _Mixer()
    assert [name for name, _ in model.named_children() if is_read_directly(model, name)] == [
        "taken",
        "clipped",
    ]
