"""The tokens and characters that mean something to both libraries."""

PAD, BOS, EOS, UNK = RESERVED = ("<pad>", "<s>", "</s>", "<unk>")  # by id
BYTE_PIECE = r"<0x[0-9A-Fa-f]{2}>"

SPACE = "▁"  # as pieces spell it
# So a ▁ in the text needs another spelling, made of noncharacters. The first of those is escaped too, or
# text that had it would not come back. Applied in this order, and undone in reverse.
ESCAPES = (("\ufdd0", "\ufdd0\ufdd1"), (SPACE, "\ufdd0\ufdd2"))
