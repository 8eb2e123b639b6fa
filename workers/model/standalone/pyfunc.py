"""The registered model's former place."""

from workers.generation.pyfunc import PyfuncModel

__all__ = ["PyfuncModel"]
