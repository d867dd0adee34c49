"""MLPerf's Edge Agentic workloads: the replay of a coding agent's turns, and the BFCL accuracy gate."""
