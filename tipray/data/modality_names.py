"""The names of the kinds of input. ``modalities.registry`` has what differs between them."""

MODALITY_NAMES = IMAGE, TEXT, TABLE = "image", "text", "table"
# In outputs and rankings: the start of a text, and whether its model saw only part of it.
TEXT_COLUMN, TRUNCATED_COLUMN = "text", "is_truncated"
