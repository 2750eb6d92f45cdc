# Office-31, webcam to amazon at 3 shots, with the paper's networks, batch and learning rates. Sized for minutes on a GPU.
data:
  root: data/office31
  lists: data/lists/office31_ssda
  source: webcam
  target: amazon
  shots: 3
model: {normalization: imagenet}
schedule: {warmup_steps: 1000, adapt_steps: 1500, eval_every: 50, checkpoint_every: 1500, log_every: 25}
