# Systolic pressure by age and sex. Try it with one --site for each file in examples/sites.
method: glm
dataset: patients
variables:
  systolic: {range: [60, 260]}
  age: {range: [18, 100]}
  sex: {levels: [female, male]}   # the first level is the reference
params:
  family: gaussian
  formula: systolic ~ scale(age, 60, 10) + sex   # age in decades from 60
privacy: {epsilon: 1.0, delta: 1.0e-6}
