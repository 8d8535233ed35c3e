"""Heat maps: where in a case a model found the evidence for its answer."""
