"""Conversion of FHIR resources to tables, and evaluation of FHIR queries."""
