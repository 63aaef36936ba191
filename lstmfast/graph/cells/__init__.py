"""Cells that are written as their equations, and how those become a program of the time loop."""
