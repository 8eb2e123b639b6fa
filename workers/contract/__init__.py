"""What the driver and the workers agree on: messages, checkpoints and schedules."""
