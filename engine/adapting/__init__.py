"""`fastecb adapt` and `fastecb suggest`: a run from two folders and a time budget, with no config."""
