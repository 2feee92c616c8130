from .causal_wan import CausalWanLoop as CausalWanLoop
from .llada2.loop import (
    BlockDenoiseConfig as BlockDenoiseConfig,
    BlockDenoiseLoop as BlockDenoiseLoop,
    BlockDenoiseStepStats as BlockDenoiseStepStats,
    BlockForward as BlockForward,
)
from .llada2.model import LLaDA2 as LLaDA2
from .llada2.offload import TideOffloadStats as TideOffloadStats
from .video.parts import TextEncoder as TextEncoder
from .navit import NaViTPreprocessor as NaViTPreprocessor
from .video.stream import VideoSettings as VideoSettings, VideoStream as VideoStream
from .waypoint.controls import CtrlInput as CtrlInput
from .waypoint.pipeline import Snapshot as Snapshot
from .waypoint.pool import World as World, WorldPool as WorldPool
from .waypoint.rollout import QUANTS as QUANTS, WorldEngine as WorldEngine
