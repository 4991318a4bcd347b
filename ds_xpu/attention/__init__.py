"""Attention that keeps no scores, where torch would keep all. docs/attention.md is its manual."""
