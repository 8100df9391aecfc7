"""What people see: progress, summaries, trees, tables and pictures."""
