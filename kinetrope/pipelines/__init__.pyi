from .causal_wan.loop import CausalWanLoop as CausalWanLoop
from .llada2.loop import (
    BlockDenoiseLoop as BlockDenoiseLoop,
    BlockDenoiseStepStats as BlockDenoiseStepStats,
    BlockForward as BlockForward,
)
from .llada2.model import LLaDA2 as LLaDA2
from .llada2.offload import TideOffloadStats as TideOffloadStats
from .llada2.settings import BlockDenoiseConfig as BlockDenoiseConfig
from .navit.preprocessing import NaViTPreprocessor as NaViTPreprocessor
from .video.stream import VideoSettings as VideoSettings, VideoStream as VideoStream
from .video.text import TextEncoder as TextEncoder
from .waypoint.engine import QUANTS as QUANTS, WorldEngine as WorldEngine
from .waypoint.inputs import CtrlInput as CtrlInput
from .waypoint.pool import World as World, WorldPool as WorldPool
from .waypoint.snapshot import Snapshot as Snapshot
