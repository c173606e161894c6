"""A fast data loader for contrastive video training."""
