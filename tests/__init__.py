"""Tests of eager code, in folders that mirror the package."""
