"""What one `with` block holds: its terms, its shared objects, and its binding to the modules."""
