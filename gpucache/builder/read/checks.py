"""What the self-check has to see once in a build."""

import enum

from gpucache.sources.example import Example


class Checks(enum.IntFlag):
    NONE = 0
    BASICS = enum.auto()  # rows of a few shapes, and pictures of a few sizes
    VARIABLES = enum.auto()
    CALLS = enum.auto()
    REASONING = enum.auto()
    EXEMPT = enum.auto()

    def without(self, other: "Checks") -> "Checks":
        return self ^ (self & other)


def details_to_check(example: Example) -> Checks:
    checks = Checks.VARIABLES if example.variables else Checks.NONE
    for turn in example.turns:
        if turn.tool_calls:
            checks |= Checks.CALLS
        if turn.reasoning:
            checks |= Checks.REASONING
        if turn.exempt:
            checks |= Checks.EXEMPT
    return checks
