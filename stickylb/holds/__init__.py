"""Held sessions: their table, how holds merge, how they reach peers, and how they are saved."""
