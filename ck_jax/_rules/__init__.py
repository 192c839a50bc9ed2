"""The primitives and their JAX rules, each rule written once for every operation."""
