"""The exact AdaLN cache of MiniMax H3. Modulation depends only on the timestep, so it is computed once.

The sidecar format, and so the public names, call the `Timesteps` of one forward a "plan".
Each file imports only those before it: schedule, layout, tables, sidecar, memo, attachment and cache.
"""

from kinetrope.integrations.adaln_cache.cache import AdaLNCache
from kinetrope.integrations.adaln_cache.schedule import AdaLNSchedule
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar

__all__ = ["AdaLNCache", "AdaLNSchedule", "AdaLNSidecar"]
