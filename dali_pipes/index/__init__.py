"""What is known of each video: found once, stored, and memory-mapped."""
