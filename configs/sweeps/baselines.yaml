# ECB and the five simplest baselines, from one warm-up.
base: officehome-ssda-3shot
schedule: {oracle: true}  # the paper's figures are the best seen on the test set
grid:
  method.name: [ecb, source_only, ent, mme, mcd, dann]
  seed: [1]
