"""From conversations to tokens and loss weights."""
