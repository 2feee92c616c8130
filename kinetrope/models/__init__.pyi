from .causal_wan import CausalWan as CausalWan, CausalWanConfig as CausalWanConfig
from .llada2 import LLaDA2Config as LLaDA2Config
from .navit import NaViT as NaViT, NaViTConfig as NaViTConfig
from .parallel import shard as shard
from .waypoint import TAEHV as TAEHV, Waypoint as Waypoint, WaypointConfig as WaypointConfig
