"""The ways to start agents, and to answer for them afterwards."""
