"""The kinds of labelled data, each with its batches, trunk and novelty."""
