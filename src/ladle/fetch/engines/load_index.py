"""Finds the buffer place of a load by its number."""

import numpy as np

from ladle._keys import Ids

NONE = -1


class LoadIndex:
    """Maps the loads of one pass to their buffer places, in a ring that grows to span them."""

    def __init__(self) -> None:
        self.loads, self.places = np.full((2, 1024), NONE)

    def find(self, loads: Ids) -> Ids:
        slots = loads % len(self.loads)
        return np.where(self.loads[slots] == loads, self.places[slots], NONE)

    def add(self, loads: Ids, places: Ids) -> None:
        size = len(self.loads)
        if np.ptp(loads) >= size or (self.loads[loads % size] != NONE).any():
            present = self.loads != NONE
            loads = np.concatenate([self.loads[present], loads])
            places = np.concatenate([self.places[present], places])
            size = 2 * int(np.ptp(loads)) + 1
            self.loads, self.places = np.full((2, size), NONE)
        self.loads[loads % size], self.places[loads % size] = loads, places

    def remove(self, loads: Ids) -> None:
        self.loads[loads % len(self.loads)] = NONE
