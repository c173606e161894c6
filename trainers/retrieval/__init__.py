"""Video-text retrieval that survives wrong captions."""
