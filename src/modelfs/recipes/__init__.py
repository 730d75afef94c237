"""How engines are built: the built-in recipes, and those that an administrator adds."""

from modelfs.recipes.recipe import Recipe, Stage, stages
from modelfs.recipes.tables import from_tables
from modelfs.values import Value

__all__ = ["Recipe", "Stage", "Value", "from_tables", "stages"]
