"""A geometry: keep the early branches wide, and take the cut from the late ones.

drod plan paper --set plugins=[examples/tapered.py] --set method.geometry=tapered
"""

from dataclasses import replace

from pydantic import Field

from drod.methods import Allowance, Geometry, Shape, register


@register("tapered")
class Tapered(Geometry):
    last_share: float = Field(default=0.25, gt=0, le=1)
    """The most that the last branch may keep of its full width. The first may keep all."""

    def cut(self, allowance: Allowance) -> Shape:
        widest, full = allowance.widest(), allowance.network.full
        if allowance.budget == 1:
            return widest
        shares = [self.last_share ** (block / (len(full.hidden) - 1)) for block in range(len(full.hidden))]
        caps = [max(1, round(share * width)) for share, width in zip(shares, full.hidden, strict=True)]
        return allowance.fit(replace(widest, hidden=tuple(map(min, widest.hidden, caps))))
