"""Torch modules and losses. Members, or dropout masks, are always the first axis."""
