"""The order of the folder's files."""

import re
from pathlib import Path

from kinetrope.integrations import adaln_cache


def test_each_file_imports_only_those_listed_above_it():
    order, folder = re.findall(r"^ +(\w+)  ", adaln_cache.__doc__, re.M), Path(adaln_cache.__file__).parent
    assert {*order, "__init__"} == {path.stem for path in folder.glob("*.py")}
    for place, file in enumerate(order):
        imports = re.findall(r"adaln_cache(?:\.(\w+) import| import (.*))", (folder / f"{file}.py").read_text("utf-8"))
        assert {name for one, several in imports for name in (one or several).split(", ")} <= set(order[:place])
