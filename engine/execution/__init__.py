"""How one step runs fast: the learner, capture, streams, the step check and self-tuning."""
