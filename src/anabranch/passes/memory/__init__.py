"""Storages, views and writes: what aliases what, and the pure module that computes the same."""
