"""What a run stores. Nothing here loads timm or a method."""
