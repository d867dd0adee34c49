"""The single-turn part of the Berkeley Function Calling Leaderboard v4, as MLPerf samples and scores it."""
