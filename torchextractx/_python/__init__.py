"""Plain Python helpers: call sites, signatures, warnings, and undoing a change to an object."""
