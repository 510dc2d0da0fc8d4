"""Loading, describing, splitting and augmenting labelled data."""
