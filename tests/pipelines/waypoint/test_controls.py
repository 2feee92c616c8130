from itertools import islice

import pytest

from kinetrope.pipelines import CtrlInput
from kinetrope.pipelines.waypoint.controls import MAX_CHARACTERS, read_controls

CLEAN = """{"button": [87, 16], "mouse": [0.25, -1], "steps": 2}
{}
{"button": [1], "scroll_wheel": -1}
"""
TYPED = """# run, turning right

  {"Steps": 2.0, "Keys": ["w", "SHIFT", "W",], "MOUSE": [2.5e-1, -1], },\t
// rest
{"button": null, "mouse": null}

{"buttons": "Mouse Left", "scroll": -1}"""
RUN = CtrlInput({87, 16}, (0.25, -1.0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "moves.jsonl"


@pytest.mark.parametrize("text", [CLEAN, TYPED], ids=["clean", "typed"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_one_control_a_step_and_then_idle(path, text, newline, encoding):
    path.write_text(text, encoding, newline=newline)
    controls = read_controls(path)
    assert controls.steps == 4
    assert list(islice(controls, 6)) == [RUN, RUN, CtrlInput(), CtrlInput({1}, scroll_wheel=-1), *[CtrlInput()] * 2]


@pytest.mark.parametrize(
    ("key", "code"),
    [
        *[('"a"', 65), ('"Z"', 90), ('"1"', 49), ("1", 1), ('"Space"', 32), ('"left"', 37), ('"ArrowUp"', 38)],
        *[('"down-arrow"', 40), ('"mouse_right"', 2), ('"MMB"', 4), ('"F1"', 112), ('"f12"', 123), ('"Ctrl"', 17)],
    ],
)
def test_keys_are_windows_codes(path, key, code):
    path.write_text(f'{{"button": [{key}]}}')
    assert next(iter(read_controls(path))).button == {code}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'button': ['W']}", "not JSON at column 2"),
        ('{"button": ["W"]} {}', "not JSON at column 19"),
        ("{", "not JSON.*on one line"),
        ('["W"]', "expected one object"),
        pytest.param("[" * 100_000, "expected one object", id="deep"),
        ('{"buton": ["W"]}', 'unknown field "buton"'),
        ('{"button": ["W"], "keys": ["A"]}', "button is given twice"),
        ('{"button": ["shfit"]}', 'unknown key "shfit". Did you mean "shift"'),
        ('{"button": "W+A"}', "unknown key .* one by one"),
        ('{"button": ["87"]}', "unknown key .* without quotes"),
        ('{"button": [-1]}', "a button's number must .* got -1"),
        ('{"button": [true]}', "a button's number must .* got true"),
        ('{"mouse": [0,5, 0]}', r"mouse must .* got \[0, 5, 0\]"),
        ('{"mouse": [NaN, 0]}', "mouse must"),
        ('{"mouse": [1e9, 0]}', "mouse must"),
        ('{"mouse": ["0.2", 0]}', "mouse must"),
        ('{"scroll_wheel": 120}', "scroll_wheel must be a whole number from -1 to 1"),
        ('{"steps": 0}', "steps must"),
        ('{"steps": 1.5}', "steps must"),
    ],
)
def test_bad_line_is_reported_with_its_number(path, line, message):
    path.write_text(f"{{}}\n\n# a comment\n{line}\n{{}}\n", newline="\r\n")
    with pytest.raises(ValueError, match=f"moves.jsonl, line 4: {message}"):
        read_controls(path)


def test_button_that_the_model_lacks_is_reported_with_its_line(path):
    path.write_text('{"button": [3]}\n\n{"button": ["shift", 2]}')
    read_controls(path).check_buttons(17)
    with pytest.raises(ValueError, match="line 3: this model has buttons 0 to 15, but not 16"):
        read_controls(path).check_buttons(16)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n# nothing\n", "holds no controls"), (CLEAN.encode("utf-16"), "save it as UTF-8")],
    ids=["empty", "utf-16"],
)
def test_unusable_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"moves.jsonl .*{message}"):
        read_controls(path)


def test_size_limit(path):
    path.write_text("{}".ljust(MAX_CHARACTERS + 1))
    with pytest.raises(ValueError, match="limit of 16,000,000"):
        read_controls(path)
