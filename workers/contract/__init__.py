"""What the driver and the workers agree on: messages, the work queue, checkpoints and schedules."""
