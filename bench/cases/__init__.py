"""The work that is timed: shapes, seeded weights and data, and the lists of cases."""
