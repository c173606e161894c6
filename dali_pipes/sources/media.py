"""How media files are told from other files and from other text: by their suffixes."""

import re

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".h264", ".h265"),
    *(".hevc", ".ivf", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg"),
    *(".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm"),
    *(".wmv", ".y4m"),
)
IMAGE_SUFFIXES = (".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
MEDIA_SUFFIXES = VIDEO_SUFFIXES + IMAGE_SUFFIXES
SUFFIXES = {"video": VIDEO_SUFFIXES, "image": IMAGE_SUFFIXES}

TOKEN = re.compile(r"(?:#([a-z]{2,3}))?#\d+$")
"""How Flickr's files number a caption after its image's name: `#0`, or `#zhc#0`."""
SUFFIX_PATTERN = (
    rf"\.(?i:{'|'.join(suffix[1:] for suffix in MEDIA_SUFFIXES)})"
    r"(?:(?:\.\d)?(?:#[a-z]{2,3})?#\d+)?"  # Flickr8k has a row for `….jpg.1#0`.
)
ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


def is_media(cell: object) -> bool:
    """Whether a table's cell is the path of a video or an image."""
    if not isinstance(cell, str) or ADDRESS.match(cell):
        return False
    return TOKEN.sub("", cell).lower().endswith(MEDIA_SUFFIXES)
