"""Sites and dispatch: which segment runs, and what happens when none fits."""
