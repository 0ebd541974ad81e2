"""Helpers for callbacks that handle batches and outputs. They need no context."""
