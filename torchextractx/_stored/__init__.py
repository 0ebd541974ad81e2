"""What opens the files of earlier releases.

- `names.py` leads from the module paths in a pickle to where those names live now.
- `handles.py` has the functions that the earliest tap handles call.
- `states.py` brings the attributes of a stored object up to date.

An attribute that a stored object lacks needs nothing here: it has a default on its class.
"""
