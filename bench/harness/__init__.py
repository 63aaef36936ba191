"""Runs the contestants in processes of their own, then checks, times and reports them."""
