purpose: Stroke after starting an ACE inhibitor or a thiazide
ethics: EXAMPLE-002
expires: 2099-12-31
privacy: {epsilon: 3.0, delta: 1.0e-6}   # for all its analyses together

events:
  either drug: {table: medication_request, atc: [C09A, C03A]}
  ace inhibitor: {table: medication_request, atc: C09A}
  diabetes: {table: condition, icd10: E10-E14}
  stroke: {table: condition, icd10: [I63, I64]}
  bmi: {table: observation, loinc: 39156-5, unit: kg/m2}

cohort:
  index: {first: either drug}
  washout: 1 year
  include:
    age: {at_least: 45}
  exclude:
    earlier stroke: {any: stroke, within: [any time before, index]}

derive:
  ace: {any: ace inhibitor, within: index}
  age: {age_at: index}
  bmi: {last: bmi, within: 1 year before}
  diabetes: {any: diabetes, within: any time before}
  years: {time_to: stroke, until: [last record, 5 years], unit: years}
  stroke: {event_of: years}

variables:
  age: {range: [45, 95]}
  bmi: {range: [15, 45]}
  years: {range: [0, 5]}

predict:
  weight: {model: propensity, gives: overlap_weight}

analyses:
  attrition: {method: attrition, share: 0.1}
  crude:
    method: cox
    params: {time: years, event: stroke, formula: ace}
  propensity:
    method: glm
    params: {family: binomial, formula: ace ~ age + bmi + diabetes}
  balance:
    method: table1
    params: {by: ace, columns: [age, bmi, diabetes], weights: weight}
  curves:
    method: kaplan_meier
    params: {time: years, event: stroke, by: ace, weights: weight}
  effect:
    method: cox
    params: {time: years, event: stroke, formula: ace, weights: weight}
    share: 2
