"""Best-fit-decreasing bin packing."""

import bisect

import numpy as np

from gpucache._numbers import Ints


def pack(lengths: Ints, capacity: int) -> Ints:
    """Each sample's pack. Longest first, each goes where it leaves the least room."""
    order = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []  # the distinct amounts of room left, sorted
    packs_with_room: dict[int, list[int]] = {}
    chosen, opened = [], 0
    for length in lengths[order].tolist():
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            number, room, opened = opened, capacity, opened + 1
        else:
            room = rooms[place]
            number = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del packs_with_room[room], rooms[place]
        chosen.append(number)
        if (room := room - length) in packs_with_room:
            packs_with_room[room].append(number)
        elif room > 0:
            packs_with_room[room] = [number]
            bisect.insort(rooms, room)
    packs = np.empty_like(order)
    packs[order] = chosen
    return packs
