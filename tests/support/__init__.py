"""What the tests in tests/ and compile_tests/ share."""
