"""What the user wrote, turned into an objective on a flat vector."""
