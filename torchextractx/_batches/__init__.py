"""Helpers for callbacks that handle batches and outputs. They need no context.

`batch` looks a key up in a step's outputs and batch. `detach` decides which objects
`detach_tensors` has to copy, and `rebuild` takes objects apart and puts their copies together.
"""
