"""One problem as pure fixed-shape steps on a flat vector. Nothing here knows of models."""
