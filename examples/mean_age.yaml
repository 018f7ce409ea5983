# The mean age of women over 40, with differential privacy.
method: mean
dataset: patients
where:
  sex: female
  age: {above: 40}
variables:
  age: {range: [40, 100]}   # public knowledge; a narrower range means less noise
  sex: {levels: [female, male]}
params: {column: age}
privacy: {epsilon: 1.0, delta: 1.0e-6}
