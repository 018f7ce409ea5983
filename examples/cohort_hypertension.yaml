# Adults with a first diagnosis of hypertension: their last BMI in the year up to it, and their time to death.
# Each site is a FHIR server, a folder of FHIR files, or a table of patients with event tables beside it.
method: mean
patient: id
params: {column: bmi}
privacy: {epsilon: 1.0, delta: 1.0e-6}

events:
  hypertension: {table: condition, snomed: [38341003, 59621000], icd10: I10-I15}
  body mass index: {table: observation, loinc: 39156-5, unit: kg/m2}

cohort:
  index: {first: hypertension}
  include:
    adults: {age: {at_least: 18}}

derive:
  age: {age_at: index}
  bmi: {last: body mass index, within: [1 year before, index]}
  years: {time_to: death, until: last record, unit: years}
  died: {event_of: years}

variables:
  age: {range: [18, 110]}
  bmi: {range: [10, 60]}
  years: {range: [0, 100]}
