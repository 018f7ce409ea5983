# Survival over three years in two arms. `wardstar plan examples/kaplan_meier.yaml` needs no data.
method: kaplan_meier
variables:
  days: {range: [0, 1095]}      # later times are censored at the end of the range
  died: {levels: [0, 1]}        # the second level is the event
  arm: {levels: [usual, new]}
params: {time: days, event: died, by: arm}
privacy: {epsilon: 1.0, delta: 1.0e-6}
