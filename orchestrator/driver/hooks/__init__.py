"""What the user wants done when a run ends. Whatever goes wrong here is reported, and never raised."""

from orchestrator.driver.hooks.runner import HookRunner

__all__ = ["HookRunner"]
