# Office-Home's twelve tasks, at one and three shots.
base: officehome-ssda-3shot
schedule: {oracle: true}  # the paper's figures are the best seen on the test set
variants:
  - {}  # ECB
  - {method.name: ent}
  - {method.name: mme}
  - {method.name: decota}
  - {method.name: cdac}
  - {method.name: sla}
  - {method.name: proml}
grid:
  data.source: [Art, Clipart, Product, Real]
  data.target: [Art, Clipart, Product, Real]
  data.shots: [1, 3]
  seed: [1]
