"""The kinds of input: how each reads instances and encodes them for the graph."""
