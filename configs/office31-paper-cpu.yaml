# Office-31, webcam to amazon at 3 shots, with the paper's ViT-B/16 and ResNet-34 at 224 px. Sized for a CPU with bf16.
data:
  root: data/office31
  lists: data/lists/office31_ssda
  source: webcam
  target: amazon
  shots: 3
model: {normalization: imagenet}
optimizer: {head_lr: 3e-3, adapt_lr_scale: 0.3}
schedule: {warmup_steps: 150, adapt_steps: 400, batch_size: 8, eval_every: 25, checkpoint_every: 25, log_every: 5}
