from . import (
    activation as activation,
    adaln as adaln,
    attention as attention,
    confidence as confidence,
    experts as experts,
    grouped as grouped,
    quantize as quantize,
    ring as ring,
    rope as rope,
    shuffle as shuffle,
)
