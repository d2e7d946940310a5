"""The uses of a word in a corpus: its neighbours, its senses, and how they change."""
