"""Files of paired texts: to score a model with no head on, and to train its vectors with."""
