"""What stands behind a method's `update`: update rules, schedules, and the layouts of their buffers."""
