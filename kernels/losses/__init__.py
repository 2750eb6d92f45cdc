"""The fused losses, one a file, and the pieces that they share."""
