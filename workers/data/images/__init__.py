"""Image files, and the processor that turns them into model inputs."""
