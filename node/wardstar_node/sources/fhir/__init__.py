"""FHIR servers as data sources, through search or bulk export."""
