"""The loaders, and the machinery that they share."""
