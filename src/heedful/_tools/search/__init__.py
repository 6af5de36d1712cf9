"""Finding better configs by measuring them. docs/tuning.md describes the method."""
