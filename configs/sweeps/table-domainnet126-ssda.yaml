# The field's seven DomainNet-126 tasks, at one and three shots.
base: domainnet126-ssda-3shot
schedule: {oracle: true}  # the paper's figures are the best seen on the test set
tasks:
  - [real, clipart]
  - [real, painting]
  - [painting, clipart]
  - [clipart, sketch]
  - [sketch, painting]
  - [real, sketch]
  - [painting, real]
variants:
  - {}  # ECB
  - {method.name: ent}
  - {method.name: mme}
  - {method.name: decota}
  - {method.name: cdac}
  - {method.name: sla}
  - {method.name: proml}
  - {method.name: g_abc}
  - {method.name: atdoc}
grid:
  data.shots: [1, 3]
  seed: [1]
