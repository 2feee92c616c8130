"""Picture and video files, as uint8 RGB arrays `[height, width, 3]`."""

from kinetrope.media.h264 import VideoWriter
from kinetrope.media.reading import MAX_PIXELS, VIDEO_SUFFIXES, fit_picture, read_picture, read_video

__all__ = ["MAX_PIXELS", "VIDEO_SUFFIXES", "VideoWriter", "fit_picture", "read_picture", "read_video"]
