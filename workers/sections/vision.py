"""The `vision` section. A job has one if, and only if, it reads images."""

from typing import Literal

from workers.sections.base import Count, Section, Text

PROCESSOR_FILE = "processor_config.json"  # beside weights that take images

Mode = Literal["frozen", "lora", "full"]
Modes = dict[str, Mode]  # for the encoder, the connector and the language model


class Parts(Section):
    encoder: Mode = "frozen"
    connector: Mode | None = None  # None follows from the rest of the spec
    language: Mode | None = None


class Vision(Section):
    encoder: Text | None = None
    train: Parts = Parts()
    max_pixels: Count | None = None
