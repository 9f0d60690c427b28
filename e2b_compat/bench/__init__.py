"""`e2b-compat bench`. docs/performance.md gives each row's method."""
