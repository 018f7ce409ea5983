"""Study files, which chain several analyses under one budget."""
