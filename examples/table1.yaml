# Women and men side by side, with missing values and standardised differences.
method: table1
dataset: patients
variables:
  age: {range: [18, 100]}   # public knowledge; a narrower range means less noise
  systolic: {range: [80, 200]}
  sex: {levels: [female, male]}
params:
  columns: [age, systolic]
  by: sex
privacy: {epsilon: 3.0, delta: 1.0e-6}
