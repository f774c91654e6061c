"""A rank's place among the others: the job's layout, and its waits for them."""
