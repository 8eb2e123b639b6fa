"""Estimates, from the shapes of a model's layers, what a token keeps for the backward pass."""

from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedModel

from workers.compat.deepspeed import full_shape
from workers.model.matrices import body_modules, expert_shares
from workers.model.tree.attention import uses_eager_attention
from workers.model.tree.scan_rows import CHUNK

_KEPT = 1.25  # of a matrix's inputs and outputs, with what the elementwise steps between matrices keep


_TREE_ROWS = (
    2.25  # tokens scanned for each of a tree's, with padding, repeated prefixes and the states of forks
)


@dataclass(frozen=True)
class ScanLayer:
    """A layer that carries a state from token to token. Sizes are values kept for a token, in all heads."""

    kernels: str  # the package that has its fast ones
    with_kernels: int  # in the model's precision
    in_pytorch: float  # in fp32
    in_autocast: float  # the part of that which is left when the inputs of its matmuls are halved
    chunk: int  # to a multiple of which PyTorch's version pads each row
    follows_trees: bool


def find_scans(model: PreTrainedModel, on_tree: bool = False) -> dict[str, ScanLayer]:
    """Finds the Mamba mixers and delta-rule layers, by the decay rate that each has."""
    modules = body_modules(model).items()
    return {name: _scan(module, on_tree) for name, module in modules if hasattr(module, "A_log")}


def _scan(module: nn.Module, on_tree: bool) -> ScanLayer:
    """The counts are fitted to the tensors that transformers' PyTorch versions save."""
    sizes, heads = vars(module), full_shape(module.get_parameter("A_log")).numel()
    state, width = sizes.get("ssm_state_size"), sizes.get("head_dim", 128)
    if state and "chunk_size" in sizes:  # Mamba 2
        chunk = CHUNK if on_tree else sizes["chunk_size"]
        kept = 3 * chunk + 6 * state + 8 * width + 3 * state * width / chunk
        return ScanLayer("mamba_ssm", heads * 4 * width, heads * kept, 0.7, chunk, True)
    if state:  # Mamba 1, which has a rate for each value of its state, and keeps that state at every token
        return ScanLayer("mamba_ssm", heads // state * 4, heads * (4 + 6 / state), 1, 1, False)
    key, value = sizes.get("head_k_dim", width), sizes.get("head_v_dim", width)
    kept = 14 * key + 8 * value + 5 * CHUNK + key * value / CHUNK
    is_by_head = "head_k_dim" in sizes
    if not is_by_head:  # Kimi's decays channel by channel, for each pair of tokens in a chunk
        kept += key * (3 * CHUNK + 40)
    return ScanLayer(
        "fla", heads * (4 * key + 3 * value + CHUNK), heads * kept, 0.85 if is_by_head else 1, CHUNK, True
    )


def scan_chunk(model: PreTrainedModel, device: torch.device) -> int:
    """Returns the length to a multiple of which the model itself pads each row of a batch."""
    scans = find_scans(model).values()
    return max((scan.chunk for scan in scans if not _has_kernels(scan, device)), default=1)


def _has_kernels(scan: ScanLayer, device: torch.device) -> bool:
    return device.type == "cuda" and find_spec(scan.kernels) is not None


@dataclass(frozen=True)
class Activations:
    """Bytes that a token keeps, on the high side."""

    kept: int
    checkpointed: int  # under activation checkpointing

    def per_token(self, checkpointed: bool) -> int:
        return self.checkpointed if checkpointed else self.kept


def estimate_activations(
    model: PreTrainedModel, dtype: torch.dtype, device: torch.device, packing: str, longest: int
) -> Activations:
    config, shares = model.config.get_text_config(), expert_shares(model)
    on_tree = packing in ("auto", "tree")
    by_layer = Counter[str]()
    for name, module in body_modules(model).items():
        if ".lora_" not in name:
            by_layer[_layer_of(name)] += int(shares.get(module, 1) * _module_bytes(module, dtype))
    scans = find_scans(model, on_tree)
    for name, scan in scans.items():
        by_layer[_layer_of(name)] += int(_scan_bytes(scan, dtype, device, on_tree))
    layers = getattr(config, "num_hidden_layers", len(by_layer))
    scores = (
        3 * getattr(config, "num_attention_heads", 0) * longest * 4 if uses_eager_attention(config) else 0
    )
    inputs = layers * getattr(config, "hidden_size", 1024) * dtype.itemsize
    # The layer that is computed again keeps its activations, and then has their gradients too.
    return Activations(by_layer.total() + layers * scores, inputs + 2 * (max(by_layer.values()) + scores))


def _layer_of(name: str) -> str:
    """Cuts a module's name after its first number. Modules outside the layers count as one more layer."""
    parts = name.split(".")
    return ".".join(parts[: next((at + 1 for at, part in enumerate(parts) if part.isdigit()), 0)])


def _module_bytes(module: nn.Module, dtype: torch.dtype) -> float:
    if isinstance(module, LoraLayer):  # which shares its input with its base layer
        return _ranks(module) * dtype.itemsize
    if isinstance(module, nn.Linear):  # whose weight may be packed
        return _KEPT * (module.in_features + module.out_features) * dtype.itemsize
    if isinstance(module, nn.Conv1d):
        return 2 * module.out_channels * dtype.itemsize
    total = 0.0
    for name, parameter in module.named_parameters(recurse=False):
        shape = full_shape(parameter)
        if len(shape) == 1 and name == "weight":  # a norm, which works in fp32
            total += 2 * shape[0] * 4
        elif len(shape) > 1 and name != "A_log" and not name.endswith("bias"):  # a matrix, or one an expert
            total += _KEPT * shape[:-2].numel() * sum(shape[-2:]) * dtype.itemsize
    return total


def _ranks(layer: LoraLayer) -> int:
    """Adds up the ranks of a layer's adapters, one for each expert, as they are padded for the matmul."""
    return int(getattr(layer, "num_experts", 1) * sum(rank + -rank % 8 for rank in layer.r.values()))


def adapter_copies(model: nn.Module, dtype: torch.dtype) -> int:
    """Counts the bytes of the experts' adapters as a pass keeps them, however few tokens it has."""
    stacks = (module for module in model.modules() if isinstance(module, ParamWrapper))
    return int(
        sum(_ranks(layer) * (layer.in_features + layer.out_features) for layer in stacks) * dtype.itemsize
    )


def _scan_bytes(scan: ScanLayer, dtype: torch.dtype, device: torch.device, on_tree: bool) -> float:
    rows = _TREE_ROWS if on_tree and scan.follows_trees else 1
    if _has_kernels(scan, device):
        return rows * scan.with_kernels * dtype.itemsize
    return rows * scan.in_pytorch * 4 * (1 if dtype == torch.float32 else scan.in_autocast)
