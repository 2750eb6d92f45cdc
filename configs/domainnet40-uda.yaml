# DomainNet-40, no target labels. Domains: real, clipart, painting, sketch.
data:
  root: data/domainnet
  lists: data/lists/domainnet_uda
  source: real
  target: clipart
  shots: 0
model: {cnn: resnet50.tv_in1k, resnet_variant: authors, normalization: imagenet}
schedule: {selection: last}
