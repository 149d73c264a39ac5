from .clock import Clock
from .continual import Batch, Continual, TaskEnd, Visit
from .continual.er import ER
from .experiment import register
from .geometry import Allowance, Geometry, Shape
from .schemes import Assignment, Scheme, Selection, Step
from .schemes.fjord import Fjord
from .server_rules import ServerRule, Update, merge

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
