from .causal_wan import CausalWanLoop as CausalWanLoop
from .llada2.loop import (
    BlockDenoiseConfig as BlockDenoiseConfig,
    BlockDenoiseLoop as BlockDenoiseLoop,
    BlockDenoiseStepStats as BlockDenoiseStepStats,
    BlockForward as BlockForward,
)
from .llada2.model import LLaDA2 as LLaDA2
from .llada2.offload import TideOffloadStats as TideOffloadStats
from .navit import NaViTPreprocessor as NaViTPreprocessor
from .video.parts import TextEncoder as TextEncoder
from .video.stream import VideoSettings as VideoSettings, VideoStream as VideoStream
from .waypoint.controls import CtrlInput as CtrlInput
from .waypoint.engine import QUANTS as QUANTS, WorldEngine as WorldEngine
from .waypoint.pool import World as World, WorldPool as WorldPool
from .waypoint.snapshot import Snapshot as Snapshot
