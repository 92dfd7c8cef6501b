"""Stand-ins and harnesses for the tests."""
