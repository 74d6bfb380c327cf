"""keyless as other frameworks' sandbox. Each module needs its extra."""
