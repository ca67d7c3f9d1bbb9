"""Programs that the tests run as ranks. Each writes what it saw to result-RANK.json."""
