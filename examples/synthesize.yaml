# A synthetic table that stands for the patients of every site together.
method: synthesize
dataset: patients
variables:
  age: {range: [18, 100]}
  sex: {levels: [female, male]}
  systolic: {range: [70, 220]}
params: {rows: 1000}
privacy: {epsilon: 2.0, delta: 1.0e-6}
