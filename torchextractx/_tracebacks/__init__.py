"""Naming the module in which an exception arose.

`notes` works it out from the traceback, for `localize` and every `ExtraContext`. `decorators` has
`localized` and `localized_module`, which raise a new exception with a name that the user chose.
"""
