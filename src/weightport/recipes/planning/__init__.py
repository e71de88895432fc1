"""Binding a recipe to a source: a planner takes it through each stage, whose rules are matched and applied."""
