"""One adapter for each trainer: `lightning` and `transformers`. Each imports its framework."""
