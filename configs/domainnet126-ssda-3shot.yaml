# DomainNet-126, three labels per target class. Domains: real, clipart, painting, sketch.
data:
  root: data/domainnet
  lists: data/lists/domainnet_ssda
  source: real
  target: clipart
  shots: 3
model: {cnn: resnet34.tv_in1k, resnet_variant: authors, normalization: imagenet}
