noise_by: hub

datasets:
  patients:
    files: /data/patients.csv
    patient: id

rules:
  - people: [researcher]
    methods: [count, mean]
    each: 5%
    total: 50%
