"""What a plugin imports to write a geometry, a scheme, a server rule or a continual method."""

from drod.clock import Clock
from drod.continual import Batch, Continual, TaskEnd, Visit
from drod.continual.er import ER
from drod.experiment import register
from drod.geometry import Allowance, Geometry
from drod.schemes import Assignment, Scheme, Step
from drod.schemes.fjord import Fjord
from drod.server_rules import ServerRule
from drod.shape import Shape
from drod.slicing import Selection, Update, merge

__all__ = [
    "ER",
    "Allowance",
    "Assignment",
    "Batch",
    "Clock",
    "Continual",
    "Fjord",
    "Geometry",
    "Scheme",
    "Selection",
    "ServerRule",
    "Shape",
    "Step",
    "TaskEnd",
    "Update",
    "Visit",
    "merge",
    "register",
]
