"""One adapter for each trainer that knows more about a step than torch shows."""
