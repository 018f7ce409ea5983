# Predict systolic pressure from age and sex, with differential privacy. Every other setting has a default.
method: train
dataset: patients
variables:
  age: {range: [18, 100]}
  sex: {levels: [female, male]}
  systolic: {range: [80, 200]}
params:
  model: linear
  target: systolic
  features: [age, sex]
privacy: {epsilon: 3.0, delta: 1.0e-6}
