# The paper's two Office-31 tasks, at one and three shots.
base: office31-ssda-3shot
schedule: {oracle: true}  # the paper's figures are the best seen on the test set
tasks:
  - [webcam, amazon]
  - [dslr, amazon]
variants:
  - {}  # ECB
  - {method.name: ent}
  - {method.name: mme}
  - {method.name: star}
  - {method.name: cdac}
  - {method.name: g_abc}
grid:
  data.shots: [1, 3]
  seed: [1]
