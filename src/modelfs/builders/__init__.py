"""The built-in builders. They import nothing from modelfs, so any Python 3.10+ can run them."""
