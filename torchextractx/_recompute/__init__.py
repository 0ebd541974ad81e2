"""Activation checkpointing: making a recomputation see what its first pass saw, and giving
gradients to what was recorded in the graphless first pass of a reentrant checkpoint."""
