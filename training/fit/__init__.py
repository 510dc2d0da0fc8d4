"""Fitting a network to any task."""
