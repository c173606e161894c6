"""What users would write without dali-pipes. These are baselines: never weaken one."""
