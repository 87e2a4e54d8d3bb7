"""Sessions, as a worker sees them: keys, holds and our cookie."""
