"""Running a user's code so that nothing it does harms the worker."""
