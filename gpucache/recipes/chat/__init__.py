"""Applies any chat template, and finds the answers in what it writes. `encoders/template.py` is the caller.

In order: `renderer` gives the text, `places` where each turn's own text lies in it, `frames` what the
template writes around turns, and `answers` the characters to supervise. `audit` checks the result.
`shortcut` and `offsets` only save time, by going past the Python of the stock calls.
"""
