"""The networks: building them, their weights, and their forward passes."""
