# Every baseline on Office-31 webcam to amazon, each in its own setting. Sized for two CPU cores.
base: office31-cpu
model: {vit: null}
# With no validation images that selects the last step, as the paper's presets do.
schedule: {adapt_steps: 200, checkpoint_every: 100, selection: validation}
# At their papers' shares of so few steps, passes over the target would take most of the time.
method: {refresh_interval: 0.25}
variants:
  - {method.name: source_only}
  - {method.name: mme}
  - {method.name: cdac}
  - {method.name: sla}
  - {method.name: decota}
  - {method.name: proml}
  - {method.name: g_abc}
  - {method.name: star}
  - {method.name: atdoc}
  - {method.name: source_only, data.shots: 0}
  - {method.name: sentry, data.shots: 0}
  - {method.name: jan, data.shots: 0}
  - {method.name: gsde, data.shots: 0}
  - {method.name: atdoc, data.shots: 0}
  - {method.name: mdd, data.shots: 0}
  - {method.name: mcc, data.shots: 0}
  - {method.name: bnm, data.shots: 0}
