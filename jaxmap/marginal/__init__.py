"""An objective with some parameters integrated or summed out."""
