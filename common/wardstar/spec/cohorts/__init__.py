"""The schema of cohort definitions and derived variables in an analysis file."""
