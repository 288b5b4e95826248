"""`t2r teach` on Meta-World: five camera demonstrations of a new task type, and no corpus."""
