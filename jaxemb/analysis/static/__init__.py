"""Static word vectors: making them, and looking into them."""
