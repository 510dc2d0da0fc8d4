"""Calling a running service."""
