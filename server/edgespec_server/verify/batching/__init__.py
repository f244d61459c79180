"""Who runs, who waits, and whose tokens go into a pass, by fair shares."""
