"""The risk and coverage of any rule: by simulation, or by Stein's unbiased estimate."""
