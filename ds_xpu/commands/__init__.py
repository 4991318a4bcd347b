"""What the report's and the planner's commands share: arguments, probes, findings and output."""
