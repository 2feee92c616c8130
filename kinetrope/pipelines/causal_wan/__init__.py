"""DreamZero's closed loop, and its solver."""
