"""Files to examples. Containers (`*_rows.py`) yield rows, and `schemas.py` turns rows into examples.

It asks `keys.py` which key is which field, and `evidence.py` whether the keys that are left matter.
"""
