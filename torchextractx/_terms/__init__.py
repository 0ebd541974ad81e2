"""A term is one recorded value. This folder checks terms, copies them, and combines those of one
name into the values that the getters return."""
