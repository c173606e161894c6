"""From an index entry and a list of frames to 8-bit planes."""
