"""Right gradients and metrics across ranks."""
