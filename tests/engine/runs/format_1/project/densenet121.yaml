data:
  root: images
  source: studio
  target: street
  image_size: 16
  workers: 0
model:
  vit: vit_tiny_patch16_224
  vit_kwargs:
    patch_size: 4
    embed_dim: 4
    depth: 1
    num_heads: 2
    num_classes: 2
  pretrained: false
  cnn: densenet121
  cnn_kwargs:
    growth_rate: 2
    block_config:
    - 1
    - 1
    num_classes: 2
method:
  tau_vit: 0.42
  tau_cnn: 0.5
schedule:
  warmup_steps: 4
  adapt_steps: 5
  batch_size: 4
  eval_every: 2
  log_every: 1
runtime:
  device: cpu
  precision: fp64
