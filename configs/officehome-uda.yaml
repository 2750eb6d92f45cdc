# Office-Home, no target labels. Domains: Art, Clipart, Product, Real.
data:
  root: data/officehome
  lists: data/lists/officehome_uda
  source: Art
  target: Clipart
  shots: 0
model: {cnn: resnet50.tv_in1k, resnet_variant: authors, normalization: imagenet}
schedule: {selection: last}
