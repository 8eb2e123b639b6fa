"""From a row's columns to a conversation."""
