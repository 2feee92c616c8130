"""The exact AdaLN cache of MiniMax H3. Modulation depends only on the timestep, so it is computed once."""

from kinetrope.integrations.adaln_cache.cache import AdaLNCache
from kinetrope.integrations.adaln_cache.schedule import AdaLNSchedule
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar

__all__ = ["AdaLNCache", "AdaLNSchedule", "AdaLNSidecar"]
