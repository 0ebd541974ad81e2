"""Naming the module in which an exception arose."""
