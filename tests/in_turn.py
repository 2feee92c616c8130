"""The `in_turn` mark, which thins a product of parameters to a Latin square. The rest of it becomes `thorough`."""

from collections import defaultdict


def out_of_turn(cases, axis):
    """The numbers of the cases to leave out, so that each choice of the other parameters keeps one value of `axis`."""
    places, groups = defaultdict(dict), defaultdict(list)
    for number, case in enumerate(cases):
        # By repr, since not every parameter can be hashed.
        others = (
            places[name].setdefault(repr(value), len(places[name])) for name, value in case.items() if name != axis
        )
        groups[tuple(others)].append(number)
    return [number for others, group in groups.items() for number in group if number != group[sum(others) % len(group)]]


def mark_thorough(items):
    tests = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("in_turn")
        if mark and not item.get_closest_marker("thorough") and mark.kwargs.items() <= item.callspec.params.items():
            tests[item.function, *mark.args].append(item)
    for (_, axis), cases in tests.items():
        for number in out_of_turn([item.callspec.params for item in cases], axis):
            cases[number].add_marker("thorough")
