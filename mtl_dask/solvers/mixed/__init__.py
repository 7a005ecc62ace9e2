"""Linear mixed models, of which the proximal models are the simplest."""
