# DomainNet-40's twelve tasks.
base: domainnet40-uda
schedule: {oracle: true}  # the paper's figures are the best seen on the test set
variants:
  - {}  # ECB
  - {method.name: mcd}
  - {method.name: jan}
  - {method.name: dann}
  - {method.name: sentry}
  - {method.name: gsde}
grid:
  data.source: [real, clipart, painting, sketch]
  data.target: [real, clipart, painting, sketch]
  seed: [1]
