"""Intervals, thresholds and certificates, from held-out rows."""
