"""Reads a spec, applies overrides, resolves its paths and checks it. Quick: it opens no model."""

from orchestrator.specs.listing import list_specs
from orchestrator.specs.load import SpecLike, default_output, load_spec
from orchestrator.specs.yaml_file import parse_overrides

__all__ = ["SpecLike", "default_output", "list_specs", "load_spec", "parse_overrides"]
