"""Forward passes that give a timm model's own result for less work."""
