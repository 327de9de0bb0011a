"""What a deployment may make of a model's outputs before it answers, such as labels or entities."""
