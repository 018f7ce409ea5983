"""A site's data: file readers, FHIR flattening, sources, snapshots and cohort construction."""
