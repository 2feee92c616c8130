"""What the tests of the server say to it, and the models that they put behind it."""

import io
import time
from dataclasses import replace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import av
import numpy as np
import torch
from PIL import Image

from kinetrope.models.causal_wan.releases import WAN_1_3B
from kinetrope.pipelines import VideoSettings, VideoStream
from kinetrope.pipelines.video.clip import random_parts
from scripts.play_client import Frame, Stub


class Listener(Stub):
    """Keeps each step's controls, by place."""

    def __init__(self, places=1, frame_size=(64, 64), seconds=0):
        super().__init__(places, frame_size, seconds)
        self.batches = []

    def step(self, places, controls):
        self.batches.append(dict(zip(places, controls, strict=True)))
        return super().step(places, controls)


def get(url):
    try:
        with build_opener(ProxyHandler({})).open(url) as response:
            return response.status, response.read()
    except HTTPError as error:
        with error:
            return error.code, error.read()


def eventually(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def answer(client, content=b""):
    """The bytes that a request brings, or its error's text. `content` is uploaded if the server asks."""
    parts = []
    while True:
        message = client.receive()
        if isinstance(message, bytes):
            parts.append(message)
        elif isinstance(message, Frame):
            continue
        elif message["type"] == "send":
            for start in range(0, len(content), message["chunk"]):
                client.socket.send(content[start : start + message["chunk"]])
        elif message["type"] in ("done", "error"):
            return message.get("message", b"".join(parts))


def ask(client, kind, /, **fields):
    client.send(kind, **fields)
    return answer(client)


def upload(client, kind, content):
    client.send("upload", kind=kind, size=len(content))
    return answer(client, content)


def picture_file(seed=0, format="PNG", size=(90, 200)):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(file, format)
    return file.getvalue()


def decode(frames):
    codec = av.CodecContext.create("h264", "r")
    pictures = [picture for frame in frames for picture in codec.decode(av.Packet(frame.data))]
    assert len(pictures) == len(frames) and not any(picture.is_corrupt for picture in pictures)
    return np.stack([picture.to_ndarray(format="rgb24") for picture in pictures])


def video_stream(streams=1, device="cpu"):
    """Of 32×16 frames. Its text encoder refuses prompts of more than 60 characters."""
    sizes = {"dim": 32, "num_heads": 2, "ffn_dim": 16, "num_layers": 1, "text_len": 3, "text_dim": 4}
    config = replace(WAN_1_3B, frame_seqlen=2, **sizes)
    model, taehv, encode = random_parts(config, 0, None, None, device=torch.device(device))

    def limited(prompts, length):
        if len(prompts[0]) > 60:
            raise ValueError(f"{prompts[0]} is too long")
        return encode(prompts, length)

    settings = VideoSettings(chunk_frames=1, window=3, sink=1, steps=(1000,), latent_size=(2, 4))
    return VideoStream(model, settings, text_encoder=limited, decoder=taehv, streams=streams)
