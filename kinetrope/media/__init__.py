"""Picture and video files, as uint8 RGB arrays `[height, width, 3]`."""

from kinetrope.media.frames import VIDEO_SUFFIXES, read_video
from kinetrope.media.picture import MAX_PIXELS, fit_picture, read_picture
from kinetrope.media.video import VideoWriter

__all__ = ["MAX_PIXELS", "VIDEO_SUFFIXES", "VideoWriter", "fit_picture", "read_picture", "read_video"]
