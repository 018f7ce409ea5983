noise_by: hub

datasets:
  patients:
    fhir:
      url: http://berlin-fhir:8080/fhir

rules:
  - people: [researcher]
    methods: [count, mean]
    each: 5%
    total: 50%
