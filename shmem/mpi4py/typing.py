"""The names that programs use in annotations. They accept anything."""

from typing import Any

SupportsBuffer = SupportsDLPack = SupportsCAI = Buffer = Bottom = InPlace = Any
Aint = Count = Displ = Offset = TypeSpec = TargetSpec = S = T = U = V = Any
BufSpec = BufSpecB = BufSpecV = BufSpecW = Any
