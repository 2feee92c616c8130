"""What the hub's real client does when a server fails, and what we then say."""

import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines import NaViTPreprocessor
from kinetrope.pipelines.video.parts import part_of

NAME = "owner/model"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """For each file its content, a status, or a content and the greater length that is claimed for it."""
    files = {}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            answer = files.get(name, files.get("*", 404))
            status, answer = (answer, b"") if isinstance(answer, int) else (200, answer)
            content, length = answer if isinstance(answer, tuple) else (answer, len(answer))
            headers = {"X-Repo-Commit": "1" * 40, "ETag": sha1(name.encode()).hexdigest(), "Content-Length": length}
            if status != 200:
                headers |= {"X-Error-Code": "EntryNotFound"} if status == 404 else {"X-Error-Message": "Try tomorrow."}
            self.send_response(status)
            for key, value in headers.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET" and "Range" not in self.headers))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield files
        server.shutdown()


@pytest.mark.parametrize("status", [403, 429, 500])
def test_a_refusal_comes_with_the_hubs_reason(served, status):
    served["*"] = status
    with pytest.raises(OSError, match=rf"^cannot download model\.safetensors of {NAME}: .*{status}.*Try tomorrow"):
        Checkpoint(NAME).tensors()


def test_a_download_that_is_cut_short_is_named(served):
    served["config.json"] = b"{", 100
    with pytest.raises(OSError, match=rf"^cannot download config\.json of {NAME}: .*expected 100"):
        Checkpoint(NAME).config("config.json")


def test_so_is_one_that_another_library_makes(served):
    from transformers import UMT5EncoderModel

    served |= {"text_encoder/config.json": b"{}", "text_encoder/model.safetensors": (b"0", 100)}
    with pytest.raises(OSError, match=f"{NAME}.*expected 100"):
        part_of(NAME, "text_encoder", UMT5EncoderModel)


def test_shards_in_the_cache_load_while_the_hub_is_down(served):
    served |= {"model.safetensors.index.json": b'{"weight_map": {"a": "shard"}}', "shard": save({"a": torch.ones(2)})}
    for filename in served:
        Checkpoint(NAME).path(filename)
    served.clear()
    served["*"] = 500
    assert Checkpoint(NAME).tensors()["a"].tolist() == [1, 1]


def test_an_optional_file_is_absent_only_if_the_hub_has_said_so(served, golden_root):
    served |= {"config.json": (golden_root / "navit" / "config.json").read_bytes(), "*": 500}
    with pytest.raises(OSError, match=r"processor_config\.json"):
        NaViTPreprocessor.from_pretrained(NAME)
    served |= {"preprocessor_config.json": b'{"max_image_tokens": 7}', "*": 404}
    assert NaViTPreprocessor.from_pretrained(NAME).max_image_tokens == 7
    served.clear()
    served["*"] = 500
    assert NaViTPreprocessor.from_pretrained(NAME).max_image_tokens == 7
