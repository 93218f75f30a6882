"""The order of an epoch, as a pure function of sizes, options and a position. NumPy only, no I/O.

Start at `steps.py`.
"""
