format: 2
output: runs/in_head_start
seed: 1
data:
  root: /project/images
  lists: null
  source: studio
  target: street
  shots: 0
  active: false
  labels: null
  image_size: 16
  bit_depth: null
  image_column: null
  label_column: null
  backend: auto
  workers: 0
  cache_dir: null
augmentation:
  flip: true
  crop: true
  operations:
  - identity
  - autocontrast
  - equalize
  - brightness
  - contrast
  - posterize
  - solarize
  - colour
  - sharpness
  - rotate
  - shear_x
  - shear_y
  - translate_x
  - translate_y
  cutout: 0.5
model:
  vit: vit_tiny_patch16_224
  cnn: resnet18
  pretrained: false
  vit_weights: null
  cnn_weights: null
  vit_kwargs:
    patch_size: 4
    embed_dim: 4
    depth: 1
    num_heads: 2
    num_classes: 2
  cnn_kwargs:
    layers:
    - 1
    - 1
    - 1
    - 1
    channels:
    - 2
    - 2
    - 2
    - 4
    stem_type: deep
    stem_width: 2
    num_classes: 2
  resnet_variant: timm
  authors_checkpoint: null
method:
  name: ecb
  tau_vit: 0.42
  tau_cnn: 0.5
  find_and_conquer: true
  conquer_steps: 4
  teaching: both
optimizer:
  vit_lr: 0.0001
  cnn_lr: 0.001
  head_lr: 0.01
  adapt_lr_scale: 1.0
  classifier_lr_scale: null
  rule: adamw
  momentum: 0.9
  beta2: 0.999
  weight_decay: 0.0005
  schedule: cosine
  lr_gamma: 0.0001
  lr_power: 0.75
  ramp: 0.3
  backend: fused
schedule:
  warmup_steps: 2
  head_start_steps: 3
  head_start_variant: auto
  adapt_steps: 3
  batch_size: 4
  eval_every: 2
  selection: null
  checkpoint_every: 2000
  log_every: 1
  warmup_from: null
  oracle: false
runtime:
  device: cpu
  precision: fp64
  lean: true
  fusion: auto
  streams: true
  cuda_graph: true
  tune: true
  zero_stage: null
  batch_norm: global
  timeout_seconds: 600
  force_distributed: false
