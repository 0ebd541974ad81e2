"""Right gradients under DDP and FSDP, and metrics pooled over ranks."""
