"""Tests that trace or compile, in folders that mirror the package, and tests of the project."""
