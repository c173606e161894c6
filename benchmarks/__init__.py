"""The benchmark suite, and the peers that it measures. It uses only the public loaders."""
