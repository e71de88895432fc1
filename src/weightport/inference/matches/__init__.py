"""How source layers can become target layers, and the ops that each way implies."""
