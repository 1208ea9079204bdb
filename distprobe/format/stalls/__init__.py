"""What a rank writes when it stalls: its stacks and its recent collectives."""
