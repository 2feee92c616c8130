"""Splitting attention's keys so that no SM idles.

A GPU runs a launch in *waves*, each of as many programs as fit on its SMs at once. Tiles of queries that fill whole
waves run as they are. The others have their keys split among several programs, and a second launch merges those.
"""

from typing import NamedTuple

from kinetrope.runtime.tiles import ceil_div

GOOD_FILL = 0.9  # beyond it, a merge costs about what it gains


class KeySplit(NamedTuple):
    """Each sample is split alike, so that its bits do not depend on its place in the batch."""

    whole: int  # how many of a sample's tiles come first, unsplit
    others: int
    splits: int  # the programs for each of the others


def wave_fill(whole: int, others: int, splits: int, places: int) -> float:
    """The share of `places` that is busy until the last program ends, if all tiles have the same work."""
    waves = ceil_div(whole, places)
    later = max(others - (waves * places - whole), 0)  # the first of the others run beside the last whole ones
    return (whole + others) / (places * (waves + ceil_div(later * splits, places) / splits))


def choose_split(samples: int, tiles: int, most_splits: int, places: int) -> KeySplit:
    """The fewest splits that fill the waves well, or else those that fill them best. `tiles` are one sample's."""
    total, best = samples * tiles, KeySplit(tiles, 0, 1)
    if total == 0:
        return best
    whole, best_fill = total // places * places // samples, wave_fill(total, 0, 1, places)
    others = total - samples * whole
    for waves in range(1, 9):
        if best_fill >= GOOD_FILL:
            break
        splits = max(min(waves * places // others, most_splits), 1)
        if (fill := wave_fill(samples * whole, others, splits, places)) > 1.05 * best_fill:
            best, best_fill = KeySplit(whole, tiles - whole, splits), fill
    return best
