"""Writes a whole model as a copy of its base's checkpoint, in which only what training changed differs.

`save_pretrained` writes only what transformers loaded, and in the installed release's format. Servers and
converters read more, and with older releases.
"""
