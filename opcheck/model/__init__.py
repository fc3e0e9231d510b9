"""The words of the architecture, as classes: spec, property, outcome, finding."""
