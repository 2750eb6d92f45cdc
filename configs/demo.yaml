# Printed digits to handwritten ones, with one handwritten label per class. Sized for two CPU cores.
data: {root: "demo:digits", source: printed, target: handwritten, shots: 1, image_size: 64}
model: {vit: vit_tiny_patch16_224.augreg_in21k_ft_in1k, cnn: resnet18.tv_in1k}
schedule: {warmup_steps: 100, adapt_steps: 160, batch_size: 12, eval_every: 20, checkpoint_every: 40, log_every: 20}
