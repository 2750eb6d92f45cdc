"""Which images a task has, and their labels."""
