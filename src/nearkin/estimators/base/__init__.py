"""What all estimators share: their contract, checked input, stored rows and explanations."""
