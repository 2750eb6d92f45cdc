"""A run's settings: their schema, how they are loaded, and their reference page."""
