"""The ladder of step times, its baseline and its workload: what `fastecb bench` runs."""
