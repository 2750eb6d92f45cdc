"""What a frozen ViT can tell of a target from one reading of each image."""
