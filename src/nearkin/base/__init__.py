"""What the estimators share: input checks, lazy and eager models, explanations and held-out rows."""
