"""The memory and the traffic of a job, worked out before it runs. The planner asks here."""
