"""The exact AdaLN cache of MiniMax H3. Modulation depends only on the timestep, so it is computed once.

The sidecar format, and so the public names, call the `Timesteps` of one forward a "plan".
Each file imports only those above it:

    schedule    which timesteps a run has
    layout      which weights the cache reads, and where a checkpoint keeps them
    tables      computing the projections' results, and the settings under which they hold
    sidecar     the file that stores them
    memo        reusing results while their weights are unchanged
    attachment  the stand-ins inside diffusers' model
    cache       `AdaLNCache`, with `attach` and `load_transformer`
"""

from kinetrope.integrations.adaln_cache.cache import AdaLNCache
from kinetrope.integrations.adaln_cache.schedule import AdaLNSchedule
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar

__all__ = ["AdaLNCache", "AdaLNSchedule", "AdaLNSidecar"]
