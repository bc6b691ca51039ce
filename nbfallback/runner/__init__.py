"""Durable runs: the loop of model steps and tool calls, and what happens when one is run again."""
