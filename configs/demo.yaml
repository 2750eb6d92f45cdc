# Printed digits to handwritten ones, with one handwritten label per class. Sized for two CPU cores.
data: {root: "demo:digits", source: printed, target: handwritten, shots: 1, image_size: 64}
# A digit is another shape when it is mirrored or half hidden.
augmentation: {flip: false, cutout: 0.25}
model: {vit: vit_tiny_patch16_224.augreg_in21k_ft_in1k, cnn: resnet18.tv_in1k}
# At the paper's rate the ViT would learn too little in these few steps to teach well.
optimizer: {vit_lr: 1.0e-3}
schedule:
  warmup_steps: 100
  adapt_steps: 120
  batch_size: 12
  eval_every: 40
  selection: coverage  # 30 validation images are too few to choose by
  checkpoint_every: 40
  log_every: 20
