"""How a run tells of itself."""
