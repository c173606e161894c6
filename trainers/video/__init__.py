"""The video contrast trainer: four views of each video, one loss."""
