import io
import json
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines import BlockDenoiseConfig, BlockDenoiseLoop, LLaDA2
from kinetrope.pipelines.llada2 import text

pytest.importorskip("transformers", minversion="5.27")
from tokenizers import Tokenizer, decoders, models

GOLDEN = Path(__file__).parents[1] / "golden" / "llada2"
# A token for each character, the two bytes of "é", and the golden checkpoint's EOS (90) and mask (93).
VOCABULARY = [chr(32 + i) for i in range(88)] + ["<0xC3>", "<0xA9>", "<eos>", "<user>", "<bot>", "<mask>", "y", "z"]
SPECIAL = VOCABULARY[90:94]
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}\n"
TEMPLATE += "{% if add_generation_prompt %}<bot>{% endif %}"
SETTINGS = {"eos_token": "<eos>", "mask_token": {"content": "<mask>"}, "chat_template": TEMPLATE}
SHORT = ("--max-tokens", 12, "--block-length", 8, "--steps", 3)


def ids_of(words):
    return [VOCABULARY.index(character) for character in words]


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "model")
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    remote = {"tokenizer_class": "Remote", "auto_map": {"AutoTokenizer": ["remote.Remote", "remote.Remote"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | remote))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return folder


def expected(folder, prompt, seed=None, **changes):
    settings = {"gen_length": 12, "block_length": 8, "steps": 3, "mask_id": 93, "eos_id": 90, "collect_stats": True}
    loop = BlockDenoiseLoop(BlockDenoiseConfig(**settings | changes), LLaDA2.from_pretrained(folder))
    tokens, records = loop.generate(prompt, seed=seed)
    return Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens) + "\n", tokens, records


CHAT = [91, *ids_of("[b]Hi"), 90, 92]


@pytest.mark.parametrize(
    ("arguments", "prompt", "changes"),
    [
        ((), CHAT, {}),
        (("--no-cache",), CHAT, {}),
        (("--gpu-experts", 4), CHAT, {}),
        (("--raw", "--threshold", 0.3), ids_of("[b]Hi"), {"threshold": 0.3}),
        (("--editing-threshold", 0.5), CHAT, {"editing_threshold": 0.5}),
        (
            ("--temperature", 3, "--top-k", 9, "--top-p", 0.8, "--seed", 7),
            CHAT,
            {"do_sample": True, "temperature": 3, "top_k": 9, "top_p": 0.8, "seed": 7},
        ),
    ],
)
def test_the_text_and_the_rates(cli, folder, arguments, prompt, changes):
    ran = cli("generate", folder, "[b]Hi", "--device", "cpu", *SHORT, *arguments)
    answer, tokens, records = expected(folder, prompt, **changes)
    assert (ran.status, ran.out) == (0, answer) and len(answer) > 5
    rates = rf"[\d.]+ tokens per second, {len(tokens) / len(records):.2f} tokens per pass\.\n"
    assert re.search(rf"{len(tokens)} tokens in [\d.]+ s and {len(records)} passes: {rates}\Z", ran.err)
    assert "Stopped at the limit of 12 new tokens" in ran.err


def test_an_eos_ends_the_answer_and_is_not_printed(cli, folder):
    _, tokens, _ = expected(folder, ids_of("Hi"))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | {"eos_token": VOCABULARY[tokens[2]]}))
    ran = cli("generate", folder, "Hi", "--raw", "--device", "cpu", *SHORT)
    before = tokens[: tokens.index(tokens[2])]
    assert ran.out == "".join(VOCABULARY[token] for token in before) + "\n"
    assert ran.err.startswith(f"{len(before) + 1} tokens in")


def test_stats_with_offload(cli, folder):
    ran = cli("generate", folder, "[b]Hi", "--device", "cpu", *SHORT, "--stats", "--gpu-experts", 4, "--jump-steps", 2)
    heading, _, *rows = (line.split() for line in ran.out.split("\n\n")[1].splitlines())
    columns = {name: [float(row[i]) for row in rows] for i, name in enumerate(heading)}
    _, _, records = expected(folder, CHAT)
    assert columns["committed"] == [record.transferred_tokens for record in records]
    later = [i for i, record in enumerate(records) if record.block > records[0].block]
    assert [columns["promotions"][i] > 0 for i in later[:2]] == [True, False]
    assert "4 of each layer's 16 experts are resident on cpu" in ran.err


def test_the_default_length_is_what_the_model_has_room_for(cli, folder):
    ran = cli("generate", folder, "a" * 253, "--raw", "--steps", 1)
    assert ran.status == 0 and "limit of 3 new tokens" in ran.err


def test_ctrl_c_keeps_the_blocks_so_far(cli, folder, monkeypatch):
    def stream(*arguments, **options):
        yield ids_of("so far"), []
        raise KeyboardInterrupt

    monkeypatch.setattr(BlockDenoiseLoop, "stream", stream)
    ran = cli("generate", folder, "Hi")
    assert (ran.status, ran.out) == (130, "so far\n") and "Traceback" not in ran.err


def test_a_character_that_the_output_cannot_hold_is_escaped(cli, folder, monkeypatch):
    records = expected(folder, CHAT)[2]
    monkeypatch.setattr(BlockDenoiseLoop, "stream", lambda *_, **__: [([*ids_of("caf"), 88, 89], records)])
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", newline="")) as out:
        ran = cli("generate", folder, "Hi")
    assert (ran.status, out.buffer.getvalue()) == (0, b"caf\\xe9\n")


def test_a_character_split_between_blocks_is_held_back(folder):
    decode = text.Tokenizer(Checkpoint(folder)).decoder()
    assert [decode([*ids_of("caf"), 88]), decode([89, 90])] == ["caf", "é"]


def test_a_tokenizers_own_padding_and_truncation_are_ignored(folder):
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_padding(length=20)
    saved.enable_truncation(2)
    saved.save(str(folder / "tokenizer.json"))
    assert text.Tokenizer(Checkpoint(folder)).encode("[b]Hi", chat=True) == CHAT


def test_files_of_their_own_with_a_bom_and_crlf(folder):
    files = {
        "tokenizer.json": (folder / "tokenizer.json").read_text(),
        "tokenizer_config.json": "{}",
        "special_tokens_map.json": json.dumps({"eos_token": "<eos>", "mask_token": "<mask>"}, indent=1),
        "chat_template.jinja": TEMPLATE,
    }
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8-sig", newline="\r\n")
    tokenizer = text.Tokenizer(Checkpoint(folder))
    assert (tokenizer.encode("[b]Hi", chat=True), tokenizer.eos_id, tokenizer.mask_id) == (CHAT, 90, 93)


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        (("Hi", "--max-tokens", 10**15), {}, "the model's limit is 256"),
        (("a" * 300,), {}, "a prompt of 303 tokens"),
        (("Hi", "--block-length", 999), {}, "block_length must be at most 256"),
        (("Hi", "--top-k", 5), {}, "pass --temperature too"),
        (("Hi", "--temperature", "inf"), {}, "temperature: expected float < 1e+38, got inf"),
        (("caf\udce9",), {}, "not valid UTF-8"),
        (("Hi",), {"tokenizer.json": None}, "has no tokenizer.json"),
        (("Hi",), {"tokenizer.json": '{"version'}, "tokenizer.json is cut short"),
        (("Hi",), {"tokenizer_config.json": "{}"}, "no chat template: pass --raw"),
        (("Hi", "--raw"), {"tokenizer_config.json": "{}"}, "mask_id must be within the model's vocabulary of 96"),
        (("Hi",), {"tokenizer_config.json": '{"eos_token": "<end>"}'}, "must be a token of its tokenizer.json"),
        (("Hi",), {"chat_template.jinja": "\n"}, "no chat template: pass --raw"),
        (("Hi",), {"chat_template.jinja": "{% if"}, "chat template of"),
        (("Hi",), {"chat_template.jinja": "{{ 1 + messages }}"}, "chat template of"),
        (("Hi",), {"config.json": '{"model_type": "llama"}'}, "got 'llama'"),
        (("Hi",), {}, "has no model.safetensors"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_needed(cli, folder, arguments, files, message):
    for name, content in {"model.safetensors": None, **files}.items():
        (folder / name).unlink() if content is None else (folder / name).write_text(content)
    ran = cli("generate", folder, *arguments)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1) and message in ran.err


def test_without_transformers(cli, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    ran = cli("generate", folder, "Hi")
    assert ran.status == 2 and "pip install transformers" in ran.err


def test_every_file_comes_from_the_revision(cli, folder, hub):
    asked = hub(folder)
    assert cli("generate", "owner/model", "Hi", "--revision", "v1", *SHORT).status == 0
    assert asked == {("owner/model", "v1")}


@pytest.mark.parametrize(("option", "message"), [("--threshold", "--threshold"), ("--jump-steps", "--gpu-experts too")])
def test_a_setting_that_could_do_nothing_is_refused(cli, folder, option, message):
    ran = cli("generate", folder, "Hi", option, 90)
    assert ran.status == 2 and message in ran.err
