"""Picture and video files, as uint8 RGB arrays `[height, width, 3]`."""

from kinetrope.media.picture import MAX_PIXELS, fit_picture, read_picture
from kinetrope.media.video import VideoWriter

__all__ = ["MAX_PIXELS", "VideoWriter", "fit_picture", "read_picture"]
