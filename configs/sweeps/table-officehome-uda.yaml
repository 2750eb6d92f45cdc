# Office-Home's twelve tasks, with no target labels.
base: officehome-uda
schedule: {oracle: true}  # the paper's figures are the best seen on the test set
variants:
  - {}  # ECB
  - {method.name: dann}
  - {method.name: mcd}
  - {method.name: mdd}
  - {method.name: mcc}
  - {method.name: bnm}
  - {method.name: atdoc}
grid:
  data.source: [Art, Clipart, Product, Real]
  data.target: [Art, Clipart, Product, Real]
  seed: [1]
