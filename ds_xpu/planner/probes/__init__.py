"""The planner's work that imports torch or DeepSpeed, and so runs in a child process."""
