"""Two towers for images and captions, and what the multilingual trainer shares with them."""
