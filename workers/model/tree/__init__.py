"""Runs the layers that mix tokens over a prefix tree: attention, convolutions and scans."""
