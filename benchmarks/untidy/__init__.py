"""The promise on tables whose rows repeat, cluster or drift, and on lopsided targets."""
