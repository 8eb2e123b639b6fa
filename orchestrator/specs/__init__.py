"""Reads a spec, applies overrides, resolves its paths and checks it. Quick: it opens no model."""

from orchestrator.specs.document import parse_overrides
from orchestrator.specs.listing import list_specs
from orchestrator.specs.load import SpecLike, default_output, load_spec

__all__ = ["SpecLike", "default_output", "list_specs", "load_spec", "parse_overrides"]
