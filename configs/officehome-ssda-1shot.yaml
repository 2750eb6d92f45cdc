# Office-Home, one label per target class. Domains: Art, Clipart, Product, Real.
data:
  root: data/officehome
  lists: data/lists/officehome_ssda
  source: Art
  target: Clipart
  shots: 1
model: {cnn: resnet34.tv_in1k, resnet_variant: authors, normalization: imagenet}
