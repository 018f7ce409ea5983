# Stewards approve this once. Its analyses then run with `wardstar run FILE --study ID`.
purpose: The age and sex of patients across the federation
ethics: EXAMPLE-001
expires: 2099-12-31
dataset: patients
columns: [age, sex]
privacy: {epsilon: 3.0, delta: 1.0e-6}   # for all its analyses together
