"""Vision-language models: their parts, their processors, and building one from two models."""
