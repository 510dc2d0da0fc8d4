"""From the graph's outputs to answers, for each layout of targets."""
