# The hazard ratio of a new treatment, adjusted for age, and whether it differs between the sites.
method: cox
variables:
  days: {range: [0, 3650]}   # later times are censored at the end of the range
  died: {levels: [0, 1]}     # the second level is the event
  arm: {levels: [usual, new]}
  age: {range: [18, 100]}
params:
  time: days
  event: died
  formula: arm + age
  heterogeneity: arm[new]
privacy: {epsilon: 3.0, delta: 1.0e-6}
