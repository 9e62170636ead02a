"""`--fix`: moves and renames stray keys, and changes no other byte."""
