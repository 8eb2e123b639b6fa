"""Runs through Ray Jobs: the bundle that is sent, the client, and the entry point on the cluster."""
