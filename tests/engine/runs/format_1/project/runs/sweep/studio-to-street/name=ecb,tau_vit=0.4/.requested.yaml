data:
  backend: auto
  cache_dir: null
  image_size: 16
  lists: null
  root: /project/images
  shots: 1
  source: studio
  target: street
  workers: 0
method:
  conquer_steps: 4
  entropy_weight: 0.1
  find_and_conquer: true
  name: ecb
  tau_cnn: 0.5
  tau_vit: 0.4
  teaching: both
model:
  authors_checkpoint: null
  cnn: resnet18
  cnn_kwargs:
    channels:
    - 2
    - 2
    - 2
    - 4
    layers:
    - 1
    - 1
    - 1
    - 1
    num_classes: 2
    stem_type: deep
    stem_width: 2
  cnn_weights: null
  pretrained: false
  resnet_variant: timm
  vit: vit_tiny_patch16_224
  vit_kwargs:
    depth: 1
    embed_dim: 4
    num_classes: 2
    num_heads: 2
    patch_size: 4
  vit_weights: null
optimizer:
  adapt_lr_scale: 1.0
  backend: fused
  cnn_lr: 0.001
  head_lr: 0.01
  lr_gamma: 0.0001
  lr_power: 0.75
  momentum: 0.9
  vit_lr: 0.0001
  weight_decay: 0.0005
output: /project/runs/sweep/studio-to-street/name=ecb,tau_vit=0.4
runtime:
  batch_norm: global
  cuda_graph: true
  device: cpu
  force_distributed: false
  fusion: auto
  lean: true
  precision: fp64
  streams: true
  timeout_seconds: 600
  zero_stage: null
schedule:
  adapt_steps: 5
  batch_size: 4
  checkpoint_every: 2000
  eval_every: 2
  log_every: 1
  oracle: false
  warmup_from: /project/runs/sweep/studio-to-street/warmup
  warmup_steps: 4
seed: 1
