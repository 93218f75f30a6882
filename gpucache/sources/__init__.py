"""Files to examples. Containers (`*_rows.py`) yield rows, and `schemas.py` turns rows into examples."""
