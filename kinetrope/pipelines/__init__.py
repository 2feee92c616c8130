"""What drives a network: pools of worlds, sampling loops, preprocessing, offload and CUDA graphs."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.pipelines.causal_wan.loop import CausalWanLoop as CausalWanLoop
    from kinetrope.pipelines.llada2.loop import (
        BlockDenoiseLoop as BlockDenoiseLoop,
        BlockDenoiseStepStats as BlockDenoiseStepStats,
        BlockForward as BlockForward,
    )
    from kinetrope.pipelines.llada2.model import LLaDA2 as LLaDA2
    from kinetrope.pipelines.llada2.offload import TideOffloadStats as TideOffloadStats
    from kinetrope.pipelines.llada2.settings import BlockDenoiseConfig as BlockDenoiseConfig
    from kinetrope.pipelines.navit.preprocessing import NaViTPreprocessor as NaViTPreprocessor
    from kinetrope.pipelines.video.stream import VideoSettings as VideoSettings, VideoStream as VideoStream
    from kinetrope.pipelines.video.text import TextEncoder as TextEncoder
    from kinetrope.pipelines.waypoint.engine import QUANTS as QUANTS, WorldEngine as WorldEngine
    from kinetrope.pipelines.waypoint.inputs import CtrlInput as CtrlInput
    from kinetrope.pipelines.waypoint.pool import World as World, WorldPool as WorldPool
    from kinetrope.pipelines.waypoint.snapshot import Snapshot as Snapshot

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "causal_wan.loop": "CausalWanLoop",
        "llada2.loop": "BlockDenoiseLoop BlockDenoiseStepStats BlockForward",
        "llada2.model": "LLaDA2",
        "llada2.offload": "TideOffloadStats",
        "llada2.settings": "BlockDenoiseConfig",
        "navit.preprocessing": "NaViTPreprocessor",
        "video.stream": "VideoSettings VideoStream",
        "video.text": "TextEncoder",
        "waypoint.engine": "QUANTS WorldEngine",
        "waypoint.inputs": "CtrlInput",
        "waypoint.pool": "World WorldPool",
        "waypoint.snapshot": "Snapshot",
    },
)
