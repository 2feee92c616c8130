"""A step of Waypoint, decoding included."""

from collections.abc import Iterator

from kinetrope.bench.cases import Case, make_case
from kinetrope.bench.workloads.waypoint import WaypointStep


def cases() -> Iterator[Case]:
    # Four layers are the fewest that have every kind: local and global, with the controller and without.
    small = {"height": 1, "width": 2, "layers": 4, "kv_heads": 1, "decoder_width": 4}
    for name, height in (("720p", 16), ("360p", 8)):
        medium = {"height": height * 3 // 8, "width": height * 3 // 4, "layers": 4, "kv_heads": 2, "decoder_width": 16}
        for worlds in (1, 2, 4, 8):
            suffix = f"-{worlds}-worlds" if worlds > 1 else ""
            yield make_case("step", f"waypoint/{name}{suffix}", WaypointStep(height, 2 * height, worlds), medium, small)
