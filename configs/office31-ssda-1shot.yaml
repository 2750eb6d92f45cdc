# Office-31, one label per target class. Domains: amazon, dslr, webcam.
data:
  root: data/office31
  lists: data/lists/office31_ssda
  source: webcam
  target: amazon
  shots: 1
# torchvision downloads AlexNet's weights; model.cnn_weights names a local copy instead.
model: {cnn: alexnet, normalization: imagenet}
