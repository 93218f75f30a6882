"""Best-fit-decreasing bin packing."""

import bisect

import numpy as np

from gpucache._numbers import Ints


def pack(lengths: Ints, capacity: int) -> Ints:
    """Each sample's pack. Longest first, each goes where it leaves the least room."""
    longest_first = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []  # the distinct amounts of room left, sorted
    packs_with_room: dict[int, list[int]] = {}
    chosen = []
    opened = 0
    for length in lengths[longest_first].tolist():
        tightest = bisect.bisect_left(rooms, length)
        if tightest == len(rooms):
            number, room = opened, capacity
            opened += 1
        else:
            room = rooms[tightest]
            number = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del packs_with_room[room], rooms[tightest]
        chosen.append(number)

        room -= length
        if room in packs_with_room:
            packs_with_room[room].append(number)
        elif room > 0:
            packs_with_room[room] = [number]
            bisect.insort(rooms, room)
    packs = np.empty_like(longest_first)
    packs[longest_first] = chosen
    return packs
