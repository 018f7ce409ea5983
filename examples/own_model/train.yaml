# Predict systolic pressure with the PyTorch model in model.py, with differential privacy.
method: train
dataset: patients
variables:
  age: {range: [18, 100]}
  sex: {levels: [female, male]}
  systolic: {range: [80, 200]}
params:
  model: model.py
  target: systolic
  features: [age, sex]
privacy: {epsilon: 3.0, delta: 1.0e-6}
