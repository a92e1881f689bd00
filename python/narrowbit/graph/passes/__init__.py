"""Rewrites of a graph, each of which matches data flow and says why it leaves a candidate alone."""
