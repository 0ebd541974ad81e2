"""How a call reaches the store: at once in eager code, or after the graph has run in compiled
code. `select.py` declares the interface, and is the one place that picks an implementation."""
